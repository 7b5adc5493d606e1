"""Training from a cfg and its weights, and taking the weights back."""

import json

import jax
import numpy as np
import pytest

import jaxdet
from jaxdet import detectors
from jaxdet.interop import foreign
from jaxdet.interop.darknet.weights import Header
from jaxdet.training import start
from tests.samples import CFG, FLOATS, run, write, write_weights


@pytest.fixture
def cfg(tmp_path):
    return write(tmp_path / "a.cfg", CFG)


def started(cfg, weights, names, **overrides):
    config = jaxdet.load_config(cfg, {"init.checkpoint": str(weights)} | overrides)
    config.data.class_names = names
    detector, given = detectors.build(config, len(names)), foreign.initial_weights(weights, config)
    return start.initial_variables(config, detector, given)["params"]["layers"]


def test_a_backbone_starts_the_layers_that_it_holds(cfg, tmp_path, caplog):
    whole = jaxdet.load(cfg, weights=write_weights(tmp_path / "a.weights")).variables["params"]
    caplog.set_level("INFO", "jaxdet")
    layers = started(cfg, write_weights(tmp_path / "a.conv.2", count=FLOATS - 14 * 9), ("a", "b"))
    jax.tree.map(np.testing.assert_array_equal, layers["000"], whole["layers"]["000"])
    assert not layers["002"]["bias"].any()
    assert "Layers 2 to 2 start fresh" in caplog.text


def test_heads_follow_the_data_and_keep_classes_by_name_in_either_spelling(cfg, tmp_path):
    weights = write_weights(tmp_path / "a.weights")
    write(tmp_path / "a.names", "sofa\ncat")
    old = jaxdet.load(cfg, weights=weights).variables["params"]["layers"]["002"]["bias"]
    new = started(cfg, weights, ("cat", "dog", "couch"))["002"]["bias"].reshape(2, 8)
    np.testing.assert_array_equal(new[:, [0, 1, 2, 3, 4, 7, 5]], old.reshape(2, 7))
    assert not new[:, 6].any()


def test_the_first_yolos_head_starts_fresh_for_other_classes(tmp_path):
    head = "[avgpool]\n[connected]\noutput=28\n[detection]\nside=2\nclasses=2\ncoords=4"
    cfg = write(tmp_path / "a.cfg", CFG[: CFG.index("[maxpool]")] + head)
    weights = write_weights(tmp_path / "a.weights", count=FLOATS + 14 * 9)
    write(tmp_path / "a.names", "a\nb")
    assert started(cfg, weights, ("a", "b"))["002"]["bias"].all()
    assert not started(cfg, weights, ("b", "a"))["002"]["bias"].any()


@pytest.mark.parametrize(
    ("seen", "keep", "steps"), [(280, True, 5), (280, False, 40), (320, True, 40)]
)
def test_the_counter_is_kept_only_if_asked_and_within_the_schedule(
    seen, keep, steps, cfg, tmp_path
):
    weights = write_weights(tmp_path / "a.weights", seen=seen)
    fields = {"init.checkpoint": weights, "init.keep_counter": keep, "train.gpus": 1}
    foreign.prepare_training(config := jaxdet.load_config(cfg, fields))
    assert (config.train.steps, config.train.seen) == (steps, seen if steps == 5 else 0)


def test_train_on_and_take_the_weights_back(cfg, blocks, tmp_path):
    weights = write_weights(tmp_path / "a.weights", (0, 2, 5), seen=8 * 27)
    command = f"--config={cfg}", f"--workdir={tmp_path}/run", f"--config.data.path={blocks}"
    command += f"--config.init.checkpoint={weights}", "--config.init.keep_counter"
    command += "--config.train.log_every=1", "--config.train.checkpoint_every=12"
    assert run(*command)[0] == 0
    weights.unlink()  # Its fork and its counter are the run's own now.
    assert "has finished, at step 13" in run(*command)[2]
    rows = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [row["train/learning_rate"] for row in rows[:3]] == pytest.approx([0.01, 0.01, 0.001])
    first, second = rows[:2]
    expected = 0.9 * first["train/loss"] + 0.1 * second["train/loss"]
    assert second["train/running_loss"] == pytest.approx(expected)

    back = tmp_path / "out/b.weights"
    assert run("export", command[1], "--format=darknet", f"--output={back}")[0] == 0
    assert Header.of(back) == (0, 2, 5, 8 * 40)
    ours, theirs = (
        jaxdet.load(tmp_path / "run"),
        jaxdet.load(back.with_suffix(".cfg"), weights=back),
    )
    jax.tree.map(np.testing.assert_array_equal, ours.variables, theirs.variables)
    assert (theirs.class_names, theirs.config.train.steps) == (("blue", "red"), 40)
    assert theirs.config.optimizer == ours.config.optimizer
    assert theirs.config.data.augment == ours.config.data.augment

    # The mean of two checkpoints is a workdir like any other.
    mean = tmp_path / "mean"
    assert (
        run("export", command[1], "--checkpoint=12,13", "--format=workdir", f"--output={mean}")[0]
        == 0
    )
    parts = [jaxdet.load(tmp_path / "run", checkpoint=step).variables for step in (12, 13)]
    jax.tree.map(
        lambda x, a, b: np.testing.assert_allclose(x, (a + b) / 2, rtol=1e-6),
        jaxdet.load(mean).variables,
        *parts,
    )
    assert (
        "model.layers.0.filters was 8 and is now 9"
        in run(*command, "--config.model.layers.0.filters=9")[2]
    )


def test_a_cfg_that_would_waste_a_run_is_remarked_on(cfg, caplog):
    fields = {"train.batch_size": 1, "train.accumulate": 1, "train.steps": 3, "train.gpus": 1}
    foreign.prepare_training(jaxdet.load_config(cfg, fields))
    assert "set for testing" in caplog.text
    assert "within its burn-in" in caplog.text
