"""Each fault is really caused. Afterwards the run must be the one that nothing disturbed."""

import contextlib
import functools
import json
import os
import resource
import shutil
import signal
import sys
import time

import jax
import numpy as np
import pytest

import jaxdet
from experiments.benchmarks import kills
from jaxdet import UserError, api
from jaxdet.errors import DivergedError, Interrupted
from jaxdet.inference import Model
from jaxdet.training import loop
from jaxdet.training.checkpoints import saved_steps
from jaxdet.training.journal import read_rows
from jaxdet.training.programs import Program
from jaxdet.training.workdir import Workdir
from tests.processes import Process
from tests.references import ROOT
from tests.samples import TINY_RCNN, TINY_SSD, TINY_YOLO, contents, flags, run, tiny_ssd, write
from tests.training import faulty

pytestmark = [pytest.mark.xdist_group("faults"), pytest.mark.unoptimised]

STEPS = 24
load = functools.partial(jaxdet.load, trust_code=True)
FIELDS = {
    "data.augment": ("flip", "tests.training.faulty.scripted"),
    "data.workers": 1,
    "train.steps": STEPS,
    "train.log_every": 12,
    "train.checkpoint_every": 12,
    "train.accumulate": 2,
    "train.deterministic": True,
    "eval.every": 12,
}


@pytest.fixture(scope="module")
def train(blocks):
    """As `jaxdet.train`, with one compilation for all these tests."""
    compiled = []

    def program_for(config):
        compiled[:] = compiled or [Program.of(config)]
        compiled[0].model.config = config
        return compiled[0]

    def train(workdir, **more):
        planned = api.plan(tiny_ssd(blocks, **(FIELDS | more)), workdir)
        loop.train(planned, api.initial_weights, program_for)

    return train


@pytest.fixture(scope="module")
def whole(train, tmp_path_factory):
    train(workdir := tmp_path_factory.mktemp("whole"))
    return workdir


@pytest.fixture
def resumes(train, whole):
    def check(workdir):
        train(workdir)
        assert kills.outcome(workdir, STEPS) == kills.outcome(whole, STEPS)

    return check


@pytest.fixture(autouse=True)
def _no_plan_is_left():
    yield
    faulty.plans.clear()
    faulty.released.set()


def in_batch(number, action):
    """In the loader's thread. The first batch is made twice, once for a rehearsal."""
    faulty.plans.append((8 * number, action))


def steps_in(workdir):
    return saved_steps(Workdir(workdir))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_between_two_lines_of_metrics(number, train, resumes, tmp_path, request):
    """It sets a handler first, since a job in the background ignores Ctrl-C."""
    handler = signal.default_int_handler
    request.addfinalizer(functools.partial(signal.signal, number, signal.signal(number, handler)))
    in_batch(7, lambda _: os.kill(os.getpid(), number))
    with pytest.raises(Interrupted, match=number.name):
        train(tmp_path)
    [step] = steps_in(tmp_path)
    assert 4 <= step <= 7
    assert (read_rows(Workdir(tmp_path)), signal.getsignal(number)) == ([], handler)
    resumes(tmp_path)


def test_a_signal_cuts_an_evaluation_short(train, resumes, tmp_path, monkeypatch):
    evaluate, seen = Model.evaluate, []

    def signalled(model, dataset, each):
        os.kill(os.getpid(), signal.SIGTERM)
        return evaluate(model, dataset, lambda *image: (seen.append(1), each(*image)))

    with monkeypatch.context() as patch:
        patch.setattr(Model, "evaluate", signalled)
        with pytest.raises(Interrupted):
            train(tmp_path)
    assert (steps_in(tmp_path), len(seen)) == ([11], 1)
    resumes(tmp_path)


def test_a_programs_own_handler_runs_after_the_save(train, tmp_path):
    seen = []
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(steps_in(tmp_path)))
    in_batch(7, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    try:
        with pytest.raises(Interrupted):
            train(tmp_path)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == [steps_in(tmp_path)] != [[]]


def test_patience_and_the_best_checkpoint_outlast_interruptions(train, tmp_path):
    fields = dict(eval__every=2, train__patience=3, train__min_gain=0.05)
    train(tmp_path / "whole", **fields)
    for _ in range(4):
        in_batch(6, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        with contextlib.suppress(Interrupted):
            train(tmp_path / "cut", **fields)
    faulty.plans.clear()
    train(tmp_path / "cut", **fields)
    last = steps_in(tmp_path / "whole")[-1]
    assert len((tmp_path / "cut/provenance.jsonl").read_text().splitlines()) > 1
    assert steps_in(tmp_path / "cut")[-1] == last < STEPS
    assert kills.outcome(tmp_path / "cut", last) == kills.outcome(tmp_path / "whole", last)
    assert load(tmp_path / "cut").step == load(tmp_path / "whole").step


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda _: 1 / 0, r"failed on .*train\d.*ZeroDivisionError.*\n.*test_faults.py, line"),
        (lambda _: sys.exit(), r"failed on .*train\d.*SystemExit"),
        (lambda _: next(iter(())), r"failed on .*train\d.*StopIteration"),
        (lambda _: faulty.released.wait() and None, r"no batch for 1 seconds"),
    ],
    ids=["raises", "exits", "ends", "hangs"],
)
def test_a_dead_loader_ends_the_run_and_loses_no_step(
    action, message, train, resumes, tmp_path, monkeypatch
):
    monkeypatch.setattr("jaxdet.data.prefetching._GRACE", 0)
    faulty.released.clear()
    in_batch(16, action)
    with pytest.raises(UserError, match=message):
        train(tmp_path, **({"data.timeout": 1} if "batch" in message else {}))
    assert steps_in(tmp_path) == [12, 15]
    resumes(tmp_path)


@contextlib.contextmanager
def no_file_past(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("period", [1, 12], ids=["in the background", "the last"])
def test_a_save_that_fails_keeps_the_checkpoint_before(period, train, whole, tmp_path, capsys):
    with no_file_past(20_000) as limit:  # `capsys` keeps the output out of any file.
        in_batch(20, limit)
        fields = dict(train__checkpoint_every=period, eval__drawn=0, train__keep=30)
        if period == 12:  # Not before the first save is over.
            faulty.plans[:] = [
                (8 * 20, lambda x: (_await(tmp_path / "checkpoints/12"), limit(x))[1])
            ]
        with pytest.raises(UserError, match=r"(?s)Cannot save step \d+ .*too large.*from step"):
            train(tmp_path, **fields)
    kept = steps_in(tmp_path)
    assert 12 <= kept[-1] < 21
    assert sorted(os.listdir(tmp_path / "checkpoints")) == sorted(map(str, kept))
    assert load(tmp_path, checkpoint="latest").step == kept[-1]
    train(tmp_path, **fields)
    assert kills.outcome(tmp_path, STEPS)[2] == kills.outcome(whole, STEPS)[2]


def _await(path):
    while not path.exists():
        time.sleep(0.01)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("pattern", ["metrics.jsonl", "tensorboard/train/*"])
def test_a_record_on_a_full_disk_fails_loudly(pattern, train, tmp_path):
    def fill(_):
        [path] = tmp_path.glob(pattern)
        path.unlink()
        path.symlink_to("/dev/full")

    in_batch(20, fill)
    with pytest.raises(UserError, match=rf"Cannot write .*{pattern[:7]}.*No space left"):
        train(tmp_path)
    assert steps_in(tmp_path) == [12]


def largest_file(folder):
    return max(folder.glob("variables/ocdbt*/d/*"), key=lambda path: path.stat().st_size)


def flip_a_bit(folder):
    data = bytearray((path := largest_file(folder)).read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "a bit": flip_a_bit,
    "a short file": lambda folder: os.truncate(largest_file(folder), 100),
    "no optimizer": lambda folder: shutil.rmtree(folder / "optimizer"),
    "its description": lambda folder: write(folder / "_CHECKPOINT_METADATA", "{"),
    "its score": lambda folder: write(folder / "metrics/metrics", "\0\0"),
    "no sums, no average": lambda folder: (
        shutil.rmtree(folder / "average"),
        (folder / "SHA256SUMS").unlink(),
    ),
    "few sums, a short file": lambda folder: (
        write(sums := folder / "SHA256SUMS", sums.read_text().splitlines()[0]),
        os.truncate(largest_file(folder), 100),
    ),
    "every file": lambda folder: [path.write_bytes(b"") for path in contents(folder)],
    "nothing left": lambda folder: (shutil.rmtree(folder), folder.mkdir()),
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Orbax's tasks.
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_falls_back_and_is_kept(damage, whole, resumes, tmp_path, caplog):
    workdir = shutil.copytree(whole, tmp_path / "run")
    DAMAGE[damage](last := workdir / f"checkpoints/{STEPS}")
    before = {path.relative_to(last): data for path, data in contents(last).items()}
    with pytest.raises(UserError, match=r"is damaged.*\nChoose another with --checkpoint: 12"):
        load(workdir, checkpoint=STEPS)
    if damage == "a bit":
        assert [load(workdir, checkpoint=c).step for c in ("latest", "best")] == [12, 12]
    caplog.clear()
    resumes(workdir)
    assert f"{last} is damaged" in caplog.text
    assert "Falling back to step 12" in caplog.text
    kept = workdir / f"damaged/{STEPS}"
    assert {path.relative_to(kept): data for path, data in contents(kept).items()} == before


def test_a_run_with_no_whole_checkpoint_does_not_start_again(whole, train, tmp_path):
    workdir = shutil.copytree(whole, tmp_path / "run")
    for folder in workdir.glob("checkpoints/*"):
        flip_a_bit(folder)
    before = contents(workdir)
    with pytest.raises(UserError, match=r"24 is damaged.*\n.*12 is damaged.*\nRestore"):
        train(workdir)
    assert contents(workdir) == before


def test_records_that_a_crash_cut_short(whole, resumes, tmp_path):
    workdir = shutil.copytree(whole, tmp_path / "run")
    (workdir / f"checkpoints/{STEPS}").rename(workdir / "checkpoints/.scratch")
    for path in workdir / "metrics.jsonl", *workdir.glob("tensorboard/*/*"):
        os.truncate(path, path.stat().st_size - 9)
    resumes(workdir)
    assert sorted(os.listdir(workdir / "checkpoints")) == ["12", "24"]


def test_a_loss_that_is_not_finite_names_its_step_its_term_and_its_images(blocks, tmp_path):
    poison = dict(name="tests.training.faulty:poisoned")
    fields = dict(train__batch_size=2, train__checkpoint_every=1, data__resample="torchvision")
    config = tiny_ssd(blocks, data__augment=[poison | dict(image="train3")], **fields)
    with pytest.raises(DivergedError, match=r"loss/box, loss/class, .*\nIts images: ") as caught:
        jaxdet.train(config, tmp_path)
    step = int(str(caught.value).split()[4].rstrip(":"))
    images = str(caught.value).splitlines()[1]
    assert (images.count("train"), "train3" in images) == (2, True)
    assert steps_in(tmp_path)[-1] == step - 1
    model = load(tmp_path, checkpoint="latest")
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(model.variables))


def test_weights_that_overflow_behind_a_finite_loss_are_not_saved(train, tmp_path):
    fields = dict(optimizer__learning_rate=3e38, optimizer__weight_decay=1e9)
    with pytest.raises(DivergedError, match=r"step 1: params/.*kernel.* not finite"):
        train(tmp_path, train__checkpoint_every=1, **fields)
    assert steps_in(tmp_path) == []


@pytest.mark.slow
def test_the_command_on_a_signal_and_beside_another(blocks, tmp_path):
    fields = TINY_SSD | {"data.path": blocks, "train.steps": 10**6, "train.checkpoint_every": 10**6}
    line = "--config=ssd", f"--workdir={tmp_path}", *flags(fields)
    with Process(*line) as process:
        process.until(lambda: read_rows(Workdir(tmp_path)))
        status, _, errors = run(*line)
        assert (status, "Another process is training" in errors) == (2, True)
        process.terminate()
        status, _, errors = process.result()
    [step] = steps_in(tmp_path)
    assert status == 143
    assert errors.endswith(f"Step {step} is saved. The same line again resumes.\nInterrupted.\n")


@pytest.mark.slow
def test_a_disk_that_fills_up(blocks, tmp_path):
    """A file system of one megabyte, which only these processes see."""
    script = (
        'mount -t tmpfs -o size=1m none "$0" || exit 77; "$@"; s=$?; cp -r "$0" "$0.left"; exit $s'
    )
    (disk := tmp_path / "disk").mkdir()
    fields = {"data.path": blocks, "train.steps": 40, "train.keep_every": 2}
    line = "--config=ssd", *flags(TINY_SSD | fields)
    if not shutil.which("unshare"):
        pytest.skip("needs unshare")
    program = "unshare", "-rm", "sh", "-c", script, disk, sys.executable, ROOT / "main.py"
    with Process(*line, f"--workdir={disk}", program=program) as process:
        status, _, errors = process.result()
    if not (left := tmp_path / "disk.left").exists():
        pytest.skip(f"cannot mount a file system here: {errors}")
    assert (status, "No space left on device" in errors, "Traceback" in errors) == (
        2,
        True,
        False,
    ), errors
    assert load(left, checkpoint="latest").step == steps_in(left)[-1]
    assert run(*line, f"--workdir={left}")[0] == 0
    assert [row["step"] for row in read_rows(Workdir(left))] == list(range(2, 41, 2))


LIMITED = """
import resource, sys, psutil
import jaxdet.cli.commands.train; from jaxdet.cli import main
limit = psutil.Process().memory_info().data + 2**31
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
sys.exit(main.main())
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on memory")
def test_running_out_of_memory_suggests_accumulation_which_mends_it(blocks, tmp_path):
    fields = {"data.size": 512, "model.backbone.widths": (512, 8, 8, 8), "train.batch_size": 32}
    fields |= {"data.path": blocks, "train.steps": 1, "eval.batch_size": 1}
    line = "--config=ssd", f"--workdir={tmp_path}", *flags(TINY_SSD | fields)
    with Process(*line, program=(sys.executable, "-c", LIMITED)) as process:
        status, _, errors = process.result()
    assert (status, "Traceback" in errors) == (2, False), errors
    assert "run out of memory" in errors
    assert "--config.train.accumulate=2" in errors
    with Process(
        *line, "--config.train.accumulate=16", program=(sys.executable, "-c", LIMITED)
    ) as p:
        p.succeed()
    assert json.loads((tmp_path / "metrics.jsonl").read_text())["step"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "small"),
    [("ssd", TINY_SSD), ("faster_rcnn", TINY_RCNN), ("yolo", TINY_YOLO)],
    ids=["ssd", "faster_rcnn", "yolo"],
)
def test_a_killed_run_is_the_same_run(name, small, blocks, tmp_path):
    """The short form of the benchmark."""
    fields = small | {"data.path": blocks, "train.steps": kills.STEPS}
    kills.finish(line := kills.command(name, fields), tmp_path)
    assert kills.trial(line, tmp_path, [len(name)]).is_same
