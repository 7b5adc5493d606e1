import csv
import html.parser
import json
import shutil
import signal
import statistics
import subprocess
import sys
import time

import jax
import pytest

import jaxdet
from jaxdet import UserError, sweeps
from jaxdet.reports import curves
from jaxdet.sweeps import ranking
from jaxdet.sweeps.adaptive import Searcher
from jaxdet.sweeps.folder import Outcome, SweepFolder
from jaxdet.sweeps.trials import Trial
from jaxdet.training import stopping
from jaxdet.training.workdir import Workdir
from tests.references import GOLDEN, ROOT
from tests.samples import TINY_SSD, contents, flags, run, write

pytestmark = [pytest.mark.xdist_group("sweeps"), pytest.mark.unoptimised]

RATE, HUGE = "optimizer.learning_rate", 1e30
SPACE = sweeps.product({RATE: (0.03, HUGE, 1e-4)}, {"seed": (0, 1)})
SHORT = TINY_SSD | {
    "train.steps": 40,
    "eval.every": 10,
    "train.log_every": 10,
    "optimizer.name": "adamw",
}
NAMES = {"data.rename": "red=<b>x</b>", "eval.drawn": 0}


def config_file(folder, space):
    text = "import jaxdet\ndef get_config(): return jaxdet.load_config('ssd')\n"
    return f"--config={write(folder / 'mine.py', f'{text}def sweep(): return {space}')}"


def table(folder):
    return list(csv.DictReader((folder / "results.csv").read_text().splitlines()))


@pytest.fixture(scope="module")
def fields(blocks):
    return SHORT | NAMES | {"data.path": str(blocks)}


@pytest.fixture(scope="module")
def swept(fields, tmp_path_factory):
    """The folder, and the functions that were compiled for it."""
    folder, compiled = tmp_path_factory.mktemp("sweep") / "=1+1", []

    def note(event, _, fun_name="", **__):
        compiled.extend([fun_name] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        jaxdet.sweep("ssd", folder, SPACE, overrides=fields)
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    return folder, compiled


def test_six_rates_and_seeds_compile_one_step(swept):
    assert sum("train_step" in name for name in swept[1]) == 1
    assert sum("_infer" in name for name in swept[1]) == 1


def test_a_trial_is_the_run_that_train_makes(swept, fields, tmp_path):
    jaxdet.train("ssd", tmp_path, overrides=fields | SPACE[-1])
    trial = swept[0] / "learning_rate=0.0001,seed=1"
    assert (trial / "metrics.jsonl").read_text() == (tmp_path / "metrics.jsonl").read_text()


def test_settings_are_ranked_and_a_diverged_one_is_recorded(swept):
    rows = table(swept[0])
    assert [(row["learning_rate"], row["status"]) for row in rows] == [
        ("0.03", "2 finished"), ("0.0001", "2 finished"), ("1e+30", "2 diverged"),
    ]  # fmt: skip
    runs = [swept[0] / f"learning_rate=0.03,seed={seed}" for seed in (0, 1)]
    best = [jaxdet.probe.metrics(trial)["val/AP"].max() for trial in runs]
    assert float(rows[0]["val/AP mean"]) == pytest.approx(statistics.mean(best), rel=1e-5)
    assert float(rows[0]["val/AP std"]) == pytest.approx(statistics.stdev(best), rel=1e-5)
    assert rows[0]["best trial"] == runs[best.index(max(best))].name
    assert (swept[0] / "results.png").read_bytes().startswith(b"\x89PNG")


def test_again_it_trains_nothing(swept, fields, tmp_path):
    folder = shutil.copytree(swept[0], tmp_path / "moved")
    status, out, said = run(
        "sweep", config_file(tmp_path, SPACE), f"--workdir={folder}", *flags(fields)
    )
    assert (status, "Training" in said, "2 diverged" in out) == (0, False, True)
    assert table(folder) == table(swept[0])
    changed = flags(fields | {"train.batch_size": 4})
    assert (
        "train.batch_size was 8"
        in run("sweep", config_file(tmp_path, SPACE), f"--workdir={folder}", *changed)[2]
    )
    assert "holds a sweep" in run("eval", f"--workdir={folder}")[2]
    assert "holds a sweep" in run("--config=ssd", f"--workdir={folder}")[2]


@pytest.mark.slow
def test_trials_of_an_edited_config_are_never_ranked_as_alike(swept, fields, tmp_path):
    folder, more = shutil.copytree(swept[0], tmp_path / "moved"), [*SPACE, {RATE: 0.01, "seed": 0}]
    with pytest.raises(UserError, match="another config"):
        jaxdet.sweep("ssd", folder, more, overrides=fields | {"train.ema": 0}, trial=6)
    frame = jaxdet.sweep("ssd", folder, more, overrides=fields | {"train.steps": 4}, trial=6)
    assert sorted(frame["train.steps"]) == ["", "4", "40", "40"]
    search = sweeps.search({"optimizer.momentum": sweeps.uniform(0, 0.9)}, trials=1)
    assert jaxdet.sweep("ssd", folder, search, overrides=fields)["best trial"][0].startswith(
        "000-mom"
    )


def test_one_trial_and_one_that_another_process_has(fields, tmp_path):
    space, folder = [{"name": "=1+1", RATE: HUGE}, {"name": "b", "seed": 1}], SweepFolder(tmp_path)
    frame = jaxdet.sweep("ssd", tmp_path, space, overrides=fields, trial=0)
    assert frame["status"].tolist() == ["1 unfinished", "1 diverged"]
    assert table(tmp_path)[1]["name"] == "'=1+1"
    with folder.claim(folder.trials()[1]):
        assert jaxdet.sweep("ssd", tmp_path, space, overrides=fields).equals(frame)
    assert "1 diverged" in jaxdet.report(tmp_path).read_text()


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"optimizer.learning_rat": 1}, "Trial learning_rat=1: .*Did you mean"),
        ({"data.train_split": "nowhere"}, "no split 'nowhere'"),
        ({"init.checkpoint": "nowhere"}, "init.checkpoint"),
        ({"model.head": "shared", "model.neck": "extra_layers"}, "Trial"),
        ({"eval.protocols": "voc"}, "first protocol or split"),
        ({"data.eval_splits": "train"}, "first protocol or split"),
    ],
)
def test_a_wrong_last_trial_stops_the_first(last, message, fields, tmp_path):
    base = jaxdet.load_config("ssd", fields)
    with pytest.raises(UserError, match=message):
        jaxdet.sweep(base, tmp_path / "sweep", [{}, last])
    assert not (tmp_path / "sweep").exists()


def test_a_run_is_not_taken_for_a_sweep(tmp_path):
    folder = shutil.copytree(GOLDEN / "workdirs/v1/run", tmp_path / "run")
    before = contents(folder)
    assert "is not a sweep" in run("sweep", "--config=ssd", f"--workdir={folder}")[2]
    assert "0 to 5" in run("sweep", "--config=ssd", f"--workdir={tmp_path}/new", "--trial=6")[2]
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("scores", "gain", "stalled"),
    [
        ([3, 1, 2], 0, True),
        ([3, 1, 4, 2], 0, False),
        ([3, 3, 3], 0, True),
        ([1, 1.4, 1.8], 1, True),
        ([1, 1.6, 2.2], 1, False),
    ],
)
def test_patience(scores, gain, stalled):
    history = dict(enumerate(scores))
    assert stopping.has_stalled(history, {"train": dict(patience=2, min_gain=gain)}) == stalled
    assert not stopping.has_stalled(history, {"train": dict(patience=0)})


@pytest.mark.slow
def test_a_run_stops_early_stays_stopped_and_goes_on_as_if_it_never_had(swept, fields, tmp_path):
    own = fields | SPACE[0] | {"train.patience": 1, "train.min_gain": 2}
    watched = {"train.histograms_every": 15, "train.profile": True}  # They change nothing.
    for _ in range(2):
        jaxdet.train("ssd", tmp_path, overrides=own | watched)
        assert jaxdet.probe.metrics(tmp_path).index[-1] == 20
    assert "step 20" in run("eval", f"--workdir={tmp_path}", "--follow", "--timeout=99")[1]
    events = b"".join(path.read_bytes() for path in tmp_path.glob("tensorboard/train/events*"))
    assert b"gradients/head/box/kernel" in events
    assert b"weights/head/box/kernel" in events
    assert any(tmp_path.glob("tensorboard/train/plugins/profile/*/*.xplane.pb"))
    jaxdet.train("ssd", tmp_path, overrides=own | {"train.patience": 0})
    whole = swept[0] / "learning_rate=0.03,seed=0"
    assert (tmp_path / "metrics.jsonl").read_text() == (whole / "metrics.jsonl").read_text()


def test_the_search_closes_in_on_a_peak():
    space = {"x": sweeps.uniform(0, 10), "part": [dict(name="a"), dict(name="b")]}
    searcher, past = Searcher(sweeps.search(space, trials=40), {}), []
    for number in range(40):
        trial = searcher.draw(number, past)
        score = (trial.fields["part"]["name"] == "b") - abs(trial.fields["x"] - 7) / 10
        past.append(Outcome(trial, "finished", {1: score}, 1))
    assert (
        statistics.median(abs(o.trial.fields["x"] - 7) for o in past[-15:]) < 1.6
    )  # Blindly: 2.5.
    assert searcher.draw(39, past[:39]) == past[-1].trial
    stale = Outcome(Trial("old", {"x": 99, "part": dict(name="a")}), "finished", {1: 9.0}, 1)
    assert searcher.draw(39, [*past[:39], stale]) == past[-1].trial


def test_a_search_prunes_and_resumes(fields, tmp_path):
    def search(trials):
        space = sweeps.search({RATE: [0.03, 0.0]}, trials, seed=1, startup=1)
        return jaxdet.sweep("ssd", tmp_path, space, overrides=fields)

    search(1)
    first = contents(next(tmp_path.glob("000-*")) / "checkpoints")
    assert search(3)["status"].tolist()[-1].endswith("pruned")
    assert contents(next(tmp_path.glob("000-*")) / "checkpoints") == first
    assert jaxdet.probe.metrics(next(tmp_path.glob("*/ended.json")).parent).index[-1] < 40


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text, self.tags, self.links = "", set(), []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, data):
        self.text += f" {data}"


def test_the_report_of_a_sweep_holds_everything_and_keeps_names_as_text(swept, tmp_path):
    folder = shutil.copytree(swept[0], tmp_path / "<i>sweep")
    assert run("report", f"--workdir={folder}")[:2] == (0, f"{folder}/report.html\n")
    page = Page(folder / "report.html")
    assert len(page.links) > 10
    assert all(link.startswith("data:") for link in page.links)
    assert not page.tags & {"i", "script"}
    assert "<b>x</b>" not in (folder / "report.html").read_text()
    for text in (
        "<i>sweep",
        "<b>x</b>",
        "diverged at step",
        "Against learning_rate=0.0001",
        '"seed"',
    ):
        assert text in page.text


def test_the_report_of_a_run_with_and_without_its_data(blocks, tmp_path):
    folder = shutil.copytree(GOLDEN / "workdirs/v1/run", tmp_path / "run")
    assert "no error analysis" in Page(jaxdet.report(folder)).text
    arguments = f"--workdir={folder}", f"--config.data.path={blocks}", "--split=val"
    assert run("eval", *arguments, f"--results={tmp_path}/own.json")[0] == 0
    assert run("report", *arguments, "--threshold=0.45", f"--against={tmp_path}/own.json")[0] == 0
    text = " ".join(Page(folder / "report.html").text.split())
    assert (text.count("threshold 0.45"), "AP50 0.000 0.000 0.000" in text) == (5, True)
    assert run("eval", *arguments, f"--against={folder}", f"--json={tmp_path}/a.json")[0] == 0
    assert json.loads((tmp_path / "a.json").read_text())["difference/AP/high"] == 0
    assert "--against" in run("report", *arguments, "--against=nowhere")[2]


def test_a_stored_sweep_is_ranked(tmp_path):
    folder = shutil.copytree(GOLDEN / "sweeps/v1", tmp_path / "sweep")
    shutil.copytree(GOLDEN / "workdirs/v1/run", folder / "learning_rate=0.02")
    text = Page(jaxdet.report(folder)).text
    assert all(word in text for word in ("1 finished", "1 diverged", "1 unfinished"))
    write(folder / "sweep.json", json.dumps(dict(format_version=99)))
    with pytest.raises(UserError, match="format 99"):
        jaxdet.report(folder)


def test_a_split_with_a_slash_in_its_name_has_its_curves_and_columns(tmp_path):
    folder = SweepFolder(shutil.copytree(GOLDEN / "sweeps/v1", tmp_path / "sweep"))
    run = Workdir(shutil.copytree(GOLDEN / "workdirs/v1/run", folder.path / "learning_rate=0.02"))
    fields = json.loads(run.config.read_text())
    fields["data"]["eval_splits"] = ["VOC2007/test"]
    write(run.config, json.dumps(fields))
    scores = {f"VOC2007/test/{key}": 0.5 for key in ("AP", "AP50", "loss")}
    write(run.metrics, json.dumps({"step": 200, **scores}) + "\n")
    assert [*curves.of(run, ["VOC2007/test"])] == ["Scores", "Loss"]
    assert "VOC2007/test/AP50 mean" in ranking.table(folder, ranking.ranked(folder))


@pytest.mark.slow
def test_killed_midway_and_finished_by_two_processes_it_gives_the_same_table(
    swept, fields, tmp_path
):
    folder = tmp_path / "sweep"
    command = [
        sys.executable,
        ROOT / "main.py",
        "sweep",
        config_file(tmp_path, SPACE),
        f"--workdir={folder}",
    ]
    command += flags(fields)
    with subprocess.Popen(command) as first:
        while (
            first.poll() is None
            and not (folder / "learning_rate=0.03,seed=1/checkpoints/10").exists()
        ):
            time.sleep(0.002)
        first.kill()
    assert first.returncode == -signal.SIGKILL
    assert not (folder / "learning_rate=0.03,seed=1/checkpoints/40").exists()
    assert [p.wait() for p in [subprocess.Popen(command) for _ in range(2)]] == [0, 0]
    assert table(folder) == table(swept[0])
