"""What a run records of its start, and what it says when it is started with something else."""

import json
import shutil
import subprocess
import sys

import jax
import orbax.checkpoint as ocp
import pytest

import jaxdet
from jaxdet import UserError, api
from jaxdet.training import provenance
from tests.processes import Process
from tests.samples import contents, run, tiny_ssd, voc_xml, write, write_voc

pytestmark = [pytest.mark.xdist_group("resuming"), pytest.mark.unoptimised]


@pytest.fixture(scope="module")
def trained(blocks, tmp_path_factory):
    jaxdet.train(tiny_ssd(blocks), workdir := tmp_path_factory.mktemp("trained"))
    return workdir


@pytest.fixture
def moved(blocks, tmp_path):
    return shutil.copytree(blocks, tmp_path / "moved")


def test_the_record_of_a_start(trained, blocks):
    [start] = map(json.loads, (trained / "provenance.jsonl").read_text().splitlines())
    assert (start["step"], start["command"], start["processes"]) == (0, sys.orig_argv, 1)
    assert start["devices"] == {jax.devices()[0].device_kind: jax.device_count()}
    versions = start["versions"]
    assert (versions["jax"], versions["jaxdet"]) == (jax.__version__, jaxdet.__version__)
    assert [(split["images"], split["boxes"]) for split in start["data"].values()] == [
        (3, 6),
        (8, 16),
    ]
    assert start["config"]["data"]["path"] == str(blocks)


def test_the_state_of_the_repository_that_holds_a_config(blocks, tmp_path):
    def git(*words):
        line = "git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.com"
        return subprocess.run([*line, *words], check=True, capture_output=True, text=True).stdout

    text = "import jaxdet\ndef get_config(): return jaxdet.load_config('ssd')\n"
    file = write(tmp_path / "configs/mine.py", text)
    for words in ["init", "-b", "trial"], ["add", "."], ["commit", "-m", "A config"]:
        git(*words)
    write(file, text + "# Edited.\n")
    plan = api.plan(file, tmp_path / "run", {"data.path": blocks})
    with plan.workdir.claim():
        provenance.record(plan.workdir, plan.config, 0, plan.fingerprints)
    state = dict(
        commit=git("rev-parse", "HEAD").strip(), branch="trial", modified=["configs/mine.py"]
    )
    assert json.loads(plan.workdir.provenance.read_text())["git"][str(tmp_path.resolve())] == state


def test_harmless_changes_are_told(trained, moved, caplog):
    caplog.set_level("INFO", "jaxdet")
    fields = dict(train__steps=9, data__workers=3, train__log_every=1, train__fsdp=True)
    assert api.plan(tiny_ssd(moved, **fields), trained).done == 4
    for text in (
        "train.steps was 4 and is now 9",
        "goes on from step 4 along the schedule, stretched to 9 steps",
        "data.workers was 0 and is now 3",
        f"is now '{moved}'",
    ):
        assert text in caplog.text


def test_a_new_period_of_permanent_checkpoints_must_spare_the_old(trained, blocks, tmp_path):
    workdir = shutil.copytree(trained, tmp_path / "run")
    jaxdet.train(tiny_ssd(blocks, train__keep_every=4), workdir)
    assert api.plan(tiny_ssd(blocks, train__keep_every=2), workdir).done == 4
    for period in 0, 3, 8:
        with pytest.raises(UserError, match="keep_every was 4"):
            api.plan(tiny_ssd(blocks, train__keep_every=period), workdir)


def test_metrics_that_outlive_their_checkpoints_are_not_replaced(trained, blocks, tmp_path):
    workdir = shutil.copytree(trained, tmp_path / "run", ignore=lambda *_: ["checkpoints"])
    with pytest.raises(UserError, match="up to step 4, but its checkpoints are gone"):
        jaxdet.train(tiny_ssd(blocks), workdir)


def test_a_follower_passes_over_a_damaged_checkpoint(trained, tmp_path):
    workdir = shutil.copytree(trained, tmp_path / "run")
    write(shutil.copytree(workdir / "checkpoints/4", workdir / "checkpoints/2") / "SHA256SUMS", "?")
    status, out, errors = run("eval", f"--workdir={workdir}", "--follow")
    assert (status, out[:6], "2 is damaged" in errors) == (0, "step 4", True)


def relabel(root, name="red"):
    write(root / "Annotations/train0.xml", voc_xml([(name, (1, 1, 30, 30))]))


EDITS = {
    r"labels of 'train' have been edited \(16 boxes then, 15 now\)": relabel,
    "image files of 'val' have other contents": lambda root: shutil.copy(
        root / "JPEGImages/val0.png", root / "JPEGImages/val1.png"
    ),
}
CHANGES = {
    "the class list has gained green": lambda root: relabel(root, "green"),
    "'train' had 8 images and now has 9": lambda root: write_voc(root, [("train", 9)]),
}


@pytest.mark.parametrize("message", EDITS | CHANGES)
def test_other_data_is_refused_by_name(message, trained, moved, caplog):
    (EDITS | CHANGES)[message](moved)
    before = contents(trained)
    with pytest.raises(UserError, match=rf"(?s){message}.*init\.checkpoint") as caught:
        jaxdet.train(tiny_ssd(moved, train__steps=8), trained)
    assert ("allow_edits" in str(caught.value), contents(trained)) == (message in EDITS, before)
    allowed = tiny_ssd(moved, train__steps=8, data__allow_edits=True)
    if message in EDITS:
        assert api.plan(allowed, trained).done == 4
        assert "The data has changed" in caplog.text
    else:
        with pytest.raises(UserError, match=message):
            api.plan(allowed, trained)


@pytest.mark.parametrize(
    ("devices", "fields", "nearest"),
    [
        (8, dict(train__batch_size=12), "8 or 16"),
        (8, dict(train__batch_size=4), "such as 8."),
        (4, dict(train__batch_size=16, train__accumulate=3), "12 or 24"),
        (2, dict(train__batch_size=8, train__norm_splits=3), "6 or 12"),
    ],
)
def test_a_batch_that_does_not_divide(devices, fields, nearest, blocks, tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: devices)
    with pytest.raises(UserError, match=nearest):
        api.plan(tiny_ssd(blocks, **fields), tmp_path)


def test_orbax_and_sha256sum_read_a_checkpoint(trained):
    with ocp.CheckpointManager(trained / "checkpoints") as manager:
        wanted = ocp.args.Composite(average=ocp.args.StandardRestore())
        stored = manager.restore(manager.latest_step(), args=wanted).average
    assert jax.tree.all(
        jax.tree.map(lambda a, b: (a == b).all(), stored, jaxdet.load(trained).variables)
    )
    if shutil.which("sha256sum"):
        subprocess.run(["sha256sum", "-c", "SHA256SUMS"], cwd=trained / "checkpoints/4", check=True)


def test_a_damaged_line_of_metrics_is_named(trained, blocks, tmp_path):
    workdir = shutil.copytree(trained, tmp_path / "run")
    write(workdir / "metrics.jsonl", b"\0\0\n" + (trained / "metrics.jsonl").read_bytes())
    with pytest.raises(UserError, match=r"metrics\.jsonl, line 1 is damaged"):
        api.plan(tiny_ssd(blocks), workdir)


@pytest.mark.slow
def test_opening_a_workdir_from_within_imports_none_of_its_files(trained, tmp_path, monkeypatch):
    """Each is a module that some library imports if it can."""
    workdir = shutil.copytree(trained, tmp_path / "run")
    for name in "torch", "tensorflow", "ipywidgets", "prometheus_client", "jax_plugins", "numexpr":
        write(workdir / f"{name}.py", f"open({str(tmp_path / name)!r}, 'w').close()\n")
    monkeypatch.chdir(workdir)
    with Process("eval", "--workdir=.", "--follow") as process:
        process.succeed()
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
