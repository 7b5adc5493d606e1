"""One device, eight devices, and two processes of two devices make one and the same run."""

import json
import os
import shutil
import signal
import socket
import sys

import numpy as np
import psutil
import pytest

import jaxdet
from experiments.benchmarks import kills
from jaxdet import UserError, cluster
from jaxdet.training.checkpoints import saved_steps
from jaxdet.training.journal import read_rows
from jaxdet.training.workdir import Workdir
from tests.processes import Process, as_mpi, as_slurm, pair
from tests.references import GOLDEN
from tests.samples import TINY_SSD, contents, run, voc_xml, write, write_voc

pytestmark = [pytest.mark.xdist_group("hosts"), pytest.mark.unoptimised]

TRAINED = GOLDEN / "workdirs/v1/run"
IMPATIENT = "import sys, jaxdet, jaxdet.cluster; jaxdet.cluster._SILENCE = 10\n"
COMMAND = "from jaxdet.cli.main import main; sys.exit(main())"
CONFIG = """
import jaxdet

def get_config():
    config = jaxdet.load_config("ssd", {fields!r})
    config.model.name = "tests.training.faulty:"
    return config
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """One image is crowded, so that the processes' shares need different padding."""
    root = write_voc(tmp_path_factory.mktemp("data"), [("train", 24), ("val", 21)])
    grid = [("red", (x, y, x + 9, y + 9)) for x in range(0, 70, 10) for y in range(0, 50, 10)]
    write(root / "Annotations/train5.xml", voc_xml(grid))
    return root


@pytest.fixture(scope="module")
def line(data, tmp_path_factory):
    fields = TINY_SSD | {"data.path": str(data), "init.checkpoint": str(TRAINED)}
    fields |= {
        "train.steps": 10,
        "train.log_every": 1,
        "train.checkpoint_every": 4,
        "data.workers": 1,
    }
    fields |= {"data.augment": ("flip", "color_jitter", "tests.training.faulty.noted")}
    folder = tmp_path_factory.mktemp("config")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NOTES", str(folder / "notes"))
        yield [f"--config={write(folder / 'watched.py', CONFIG.format(fields=fields))}"]


@pytest.fixture(scope="module")
def alone(line, tmp_path_factory):
    status, _, errors = run(*line, f"--workdir={(workdir := tmp_path_factory.mktemp('one'))}")
    assert status == 0, errors
    return workdir


@pytest.fixture(scope="module")
def together(line, tmp_path_factory):
    """Under Slurm, with sharded weights. The second process cannot see the first one's workdir."""
    root = tmp_path_factory.mktemp("two")
    own = [[f"--workdir={root / host / 'run'}"] for host in "ab"]
    with pair(
        *line, "--config.train.fsdp", launcher=as_slurm, own=own, NOTES=root / "notes"
    ) as both:
        said = [process.succeed() for process in both]
    return root, [process.pid for process in both], said


def column(workdir, key):
    return [row[key] for row in read_rows(Workdir(workdir))]


def assert_same_run(workdir, alone, data):
    for key in "step", "train/checksum", "train/rows":
        assert column(workdir, key) == column(alone, key)
    assert len(set(column(alone, "train/checksum"))) == 10
    assert set(column(alone, "train/rows")) == {2, 35}
    assert column(workdir, "train/loss") == pytest.approx(column(alone, "train/loss"), rel=1e-4)
    # Its checkpoint opens on one device, and scores there what it did on several.
    result = jaxdet.load(workdir, trust_code=True).evaluate(jaxdet.open_dataset(data, "val"))
    logged = read_rows(Workdir(workdir))[-1]
    assert 0.2 < result.scores["AP"] == logged["val/AP"] < 1
    assert result.losses["loss"] == pytest.approx(logged["val/loss"], rel=1e-5)


@pytest.mark.slow
def test_eight_devices_make_the_run_of_one(line, alone, data, tmp_path):
    with Process(*line, f"--workdir={tmp_path}", devices=8) as process:
        assert "on 8 cpu device(s)" in process.succeed()[1]
    assert_same_run(tmp_path, alone, data)


@pytest.mark.slow
def test_two_processes_make_the_run_of_one(together, alone, data):
    root, _, (first, second) = together
    assert_same_run(root / "a/run", alone, data)
    assert "on 4 cpu device(s) of 2 processes" in first[1]
    assert first[0].startswith("Step 10 on 'val'")
    assert (second[0], "loss" in second[1], (root / "b").exists()) == ("", False, False)


@pytest.mark.slow
def test_each_process_loads_only_its_share(together):
    root, pids, _ = together
    # Of the first epoch. The first share is made twice, once for a rehearsal.
    first, second = ((root / f"notes.{pid}").read_text().split()[4:16] for pid in pids)
    assert len({*first, *second}) == 24


@pytest.mark.slow
@pytest.mark.parametrize("model", ["v1", "v1_mask_rcnn"])
def test_two_processes_score_each_image_once(model, data, outlined, tmp_path):
    path = data if model == "v1" else outlined
    line = "eval", f"--workdir={GOLDEN}/workdirs/{model}/run", f"--config.data.path={path}"

    def outputs(name):
        return "--split=val", f"--json={tmp_path}/{name}.json", f"--results={tmp_path}/{name}.found"

    with pair(*line, launcher=as_mpi, own=[outputs("two"), outputs("other")]) as both:
        assert run(*line, *outputs("one"))[0] == 0
        for process in both:
            process.succeed()
    read = {path.name: json.loads(path.read_text()) for path in tmp_path.iterdir()}
    assert sorted(read) == ["one.found", "one.json", "two.found", "two.json"]
    assert read["two.json"] == read["one.json"]
    assert read["one.json"]["AP" if model == "v1" else "mask/AP"] > 0.3
    for key in "image_id", "score":
        one, two = ([row[key] for row in read[f"{name}.found"]] for name in ("one", "two"))
        np.testing.assert_allclose(two, one, atol=1e-4)


@pytest.mark.slow
def test_a_lost_process_ends_the_other_and_both_resume(line, together, tmp_path):
    line, workdir = [*line, "--config.train.fsdp", f"--workdir={tmp_path}"], Workdir(tmp_path)
    with pair(*line, program=(sys.executable, "-c", IMPATIENT + COMMAND)) as (first, second):
        first.until(lambda: saved_steps(workdir))
        for process in first, second:
            sockets = psutil.Process(process.pid).net_connections()
            assert {one.laddr.ip.removeprefix("::ffff:") for one in sockets} == {"127.0.0.1"}
        second.kill()
        status, _, errors = first.result()
    # A broken connection does not always reach a device that is waiting. JAX's heartbeat does.
    assert {2: "has lost another process", -signal.SIGABRT: "another task died"}[status] in errors
    assert saved_steps(workdir)[-1] < 10
    with pair(*line) as both:
        assert "Resuming at step" in both[0].succeed()[1]
        both[1].succeed()
    assert kills.outcome(tmp_path, 10) == kills.outcome(together[0] / "a/run", 10)


PROGRAM = """
path, workdir, *where = sys.argv[1:]
address, count, rank = (flag.partition("=")[2] for flag in where)
jaxdet.join_hosts(address, int(count), int(rank))
model, data = jaxdet.load(workdir), jaxdet.open_dataset(path, "val")
try:
    model.evaluate(data, lambda index, found: 1 / (index - 20))
except Exception as error:
    print(repr(error), flush=True)
while True:
    model.evaluate(data)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "fate"), [(1, signal.SIGSTOP), (0, signal.SIGKILL)])
def test_a_program_is_not_left_waiting(rank, fate, data):
    """For a process that raises; and then for one that goes silent, or for the coordinator."""
    with pair(
        data, TRAINED, devices=1, program=(sys.executable, "-c", IMPATIENT + PROGRAM)
    ) as both:
        both[0].until(lambda: "Process 1: ZeroDivisionError" in both[0].said()[0])
        both[rank].send_signal(fate)
        status, _, errors = both[1 - rank].result(timeout=120)
    assert status != 0
    assert "another task died" in errors or "Gloo all-reduce failed" in errors


@pytest.mark.slow
def test_a_signal_to_one_process_saves_and_ends_both(line, alone, tmp_path):
    """What one device saved goes on in two processes, and what they save goes on in one."""
    workdir = Workdir(shutil.copytree(alone, tmp_path / "run"))
    line = *line, f"--workdir={workdir.path}", "--config.train.checkpoint_every=100000"
    with pair(*line, "--config.train.steps=100000") as both:
        both[0].until(lambda: len(read_rows(workdir)) > 12)
        both[1].send_signal(signal.SIGTERM)
        assert [process.result()[0] for process in both] == [143, 143]
    step = saved_steps(workdir)[-1]
    assert step == len(read_rows(workdir)) > 12
    assert run(*line, f"--config.train.steps={step + 1}")[0] == 0
    starts = [json.loads(text) for text in workdir.provenance.read_text().splitlines()]
    assert [(one["step"], one["processes"]) for one in starts] == [(0, 1), (10, 2), (step, 1)]


@pytest.mark.slow
def test_processes_that_differ_are_refused(line, tmp_path):
    with pair(*line, f"--workdir={tmp_path}", own=[[], ["--config.seed=1"]]) as both:
        for status, _, errors in [process.result() for process in both]:
            assert (status, "Processes 0 and 1 differ in seed" in errors) == (2, True), errors
    assert contents(tmp_path) == {}


@pytest.fixture
def joined(monkeypatch):
    """What JAX is asked to join. Nothing connects."""

    class Asked(Exception):
        pass

    def initialize(*arguments, **options):
        assert options["cluster_detection_method"] == "deactivate"
        raise Asked(*arguments, options["coordinator_bind_address"])

    def join(variables, **given):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        try:
            return cluster.join_hosts(**given)
        except Asked as asked:
            return asked.args

    monkeypatch.setattr("jax.distributed.initialize", initialize)
    for name in [name for name in os.environ if name.startswith(("SLURM_", "OMPI_", "PMI_"))]:
        monkeypatch.delenv(name)
    return join


BATCH = dict(SLURM_JOB_ID=7, SLURM_NTASKS=16, SLURM_PROCID=9, SLURM_LOCALID=1)
SRUN = BATCH | dict(SLURM_STEP_NODELIST="gpu[003-004]")
MPI = dict(OMPI_COMM_WORLD_SIZE=4, OMPI_COMM_WORLD_RANK=3, OMPI_COMM_WORLD_LOCAL_RANK=0)
HYDRA = dict(PMI_SIZE=4, PMI_RANK=3, MPI_LOCALRANKID=1, JAX_COORDINATOR_ADDRESS="gpu1:5")
FLAGS = dict(coordinator_address="localhost:5", num_processes=2, process_id=1)


@pytest.mark.parametrize(
    ("variables", "given", "asked"),
    [
        ({}, {}, None),
        (BATCH, {}, None),
        (SRUN, dict(num_processes=1), None),
        (SRUN | dict(SLURM_STEP_NUM_TASKS=1, SLURM_PROCID=0), {}, None),
        (SRUN, {}, ("gpu003:61447", 16, 9, 1, None)),
        (SRUN | dict(JAX_LOCAL_DEVICE_IDS="0,1"), {}, ("gpu003:61447", 16, 9, None, None)),
        (SRUN | MPI, dict(coordinator_address="gpu1:5"), ("gpu1:5", 4, 3, 0, None)),
        (HYDRA, {}, ("gpu1:5", 4, 3, 1, None)),
        ({}, FLAGS, ("localhost:5", 2, 1, None, "localhost:5")),
    ],
)
def test_what_each_launcher_asks_of_jax(variables, given, asked, joined):
    assert joined(variables, **given) == asked


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (dict(num_processes=None), "need --num_processes"),
        (dict(num_processes=0), "Give 1 or more"),
        (dict(process_id=None), "from 0 to 1"),
        (dict(process_id=2), "from 0 to 1"),
        (dict(coordinator_address=None), "HOST:PORT"),
        (dict(coordinator_address="localhost"), "HOST:PORT"),
    ],
)
def test_flags_that_cannot_join(given, message, joined):
    with pytest.raises(UserError, match=message):
        joined({}, **(FLAGS | given))


def test_a_port_that_is_taken(joined):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(UserError, match="Address already in use"):
            joined({}, coordinator_address=address, num_processes=2, process_id=0)
