import functools
import sys

import numpy as np
import pytest

import jaxdet
from experiments.benchmarks import agreement, learning, races, racing
from experiments.benchmarks.__main__ import GROUPS
from experiments.benchmarks.figures import Figure
from experiments.benchmarks.ours import models
from experiments.benchmarks.report import Report


def scoring_race(peers_images):
    peer = racing.Entrant(sys.executable, "peers.scoring.score", dict(images=peers_images))
    check = functools.partial(agreement.same_numbers, tolerance=1e-6)
    return racing.Race("scoring", "Scoring", races.ours("scoring.score", images=9), [peer], check)


def test_a_race_is_run_and_reported_beside_what_the_folder_held(tmp_path):
    Report(tmp_path, "A machine", GROUPS).add(Figure("start", "Starting", 9.0, "s", 8))
    [result] = racing.run([scoring_race(9)], seconds=0, is_crowded=True)
    assert len(result.ours.seconds) == len(result.peer.seconds) == 3
    Report(tmp_path, "A machine", GROUPS).add(result._replace(target=1e-9))
    text = (tmp_path / "speed.md").read_text()
    assert all(part in text for part in ("| pycocotools 2.", "1e-09, met", "8 s, missed"))
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")
    assert "Starting" not in Report(tmp_path, "Another machine", GROUPS).text()


def test_sides_that_differ_are_not_timed():
    first, second = racing.run([scoring_race(10), scoring_race(9)], seconds=0, is_crowded=True)
    assert "Not equal" in first.cause
    assert second.ours.seconds


@pytest.mark.slow
def test_a_gpus_races_can_count_their_arithmetic(monkeypatch):
    fields = {"data.size": (64, 64), "data.class_names": ("a",), "train.steps": 9}
    config = jaxdet.load_config("mask_rcnn", fields)
    monkeypatch.setattr(models, "_loaded", lambda **_: jaxdet.Model(config, {}))
    one, two = (models.flops("infer", batch, classes=1)() for batch in (1, 2))
    assert two == pytest.approx(2 * one, rel=0.05)
    assert models.flops("train", 1, classes=1)() > 1e6


@pytest.mark.parametrize("field", ["boxes", "scores", "labels", "mask"])
def test_detections_must_agree_in_every_field(field):
    boxes = 20 * np.arange(16.0).reshape(4, 4)
    found = dict(boxes=boxes, scores=np.linspace(0.9, 0.6, 4), labels=np.arange(4), mask=90)
    agreement.same_detections([found], [found | dict(boxes=boxes + 0.5)], 1e-3)
    with pytest.raises(AssertionError):
        agreement.same_detections([found], [found | {field: found[field] + 4}], 1e-3)


def test_no_term_of_a_loss_may_be_missing_or_off():
    terms = {"loss/class": 2.0, "loss/box": 0.01, "gradient_norm": 5.0}
    agreement.same_terms(terms | {"loss": 2.01}, terms, 0.1)
    for ours in (terms | {name: 0.1} for name in ("loss/box", "loss/mask", "gradient_norm")):
        with pytest.raises(AssertionError):
            agreement.same_terms(ours, terms, 0.1)


@pytest.mark.parametrize(("score", "is_there"), [(0.9, True), (0.8, False)])
def test_a_learning_run_says_whether_it_reached_the_goal(tmp_path, score, is_there):
    program = f"import sys; print('{{\"val/AP50\": {score}}}', file=open(sys.argv[1], 'w'))"
    command = [sys.executable, "-c", program, tmp_path / "metrics.jsonl"]
    assert learning.until(learning._has_learnt, command, tmp_path).is_there == is_there
    with pytest.raises(SystemExit, match="IsADirectoryError"):
        learning.until(bool, [*command[:-1], tmp_path], tmp_path / "other")
