import json

import jax
import numpy as np
import pytest
from flax import traverse_util

import jaxdet
from jaxdet import UserError, detectors
from jaxdet.data import loader
from jaxdet.tracing import abstract_variables
from jaxdet.training import start
from jaxdet.training.step import make_step
from jaxdet.transfer import Weights, shapes, transfer
from tests.samples import TINY_RCNN, TINY_SSD, flags, run, tiny_ssd

pytestmark = [pytest.mark.xdist_group("finetuning"), pytest.mark.unoptimised]


def flat(variables):
    return traverse_util.flatten_dict(jax.device_get(variables), sep="/")


def prepared(blocks, **overrides):
    dataset = jaxdet.open_dataset(blocks)
    config = start.resolve(tiny_ssd(blocks, **overrides), dataset, {"val": dataset})
    detector = detectors.build(config, 2)
    variables = start.initial_variables(config, detector)
    return config, detector, variables, loader.train_batches(dataset, config)


def stepped(blocks, steps=1, **overrides):
    """The variables at the start, the state after some steps, and the last metrics."""
    config, detector, variables, batches = prepared(blocks, **overrides)
    state, step = start.placed(config, variables), make_step(config, detector)
    for index in range(steps):
        state, metrics = step(state, batches[index])
    return flat(variables), state, metrics


SGD = dict(optimizer__name="sgd", optimizer__clip_norm=0, optimizer__learning_rate=1.0)


@pytest.mark.parametrize(
    ("overrides", "frozen"),
    [
        (dict(train__freeze="backbone/stem,*/box/bias"), ("backbone/stem/", "head/box/bias")),
        (dict(train__frozen_norm=True, optimizer__name="adamw"), ("norm",)),
    ],
)
def test_frozen_means_no_decay_and_no_drift(overrides, frozen, blocks):
    before, state, _ = stepped(blocks, 3, optimizer__weight_decay=0.5, **overrides)
    for after in flat(state.variables), flat(state.average):
        still = {name for name in before if np.array_equal(before[name], after[name])}
        assert still == {name for name in before if any(part in name for part in frozen)}
    assert not any(
        "stem']['norm" in str(path) for path, _ in jax.tree.leaves_with_path(state.optimizer)
    )


def test_a_frozen_norm_uses_its_stored_statistics_in_training(blocks):
    _, detector, variables, batches = prepared(blocks, train__frozen_norm=True)
    images, sizes = batches[0].images, batches[0].sizes
    training, scoring = (
        detector.apply(variables, images, sizes, train=t)[0] for t in (True, False)
    )
    np.testing.assert_array_equal(training.logits, scoring.logits)


def test_multipliers_scale_whole_updates_and_the_first_match_counts(blocks):
    factors = {"backbone/stem": 0, "backbone": 0.25, "*/bias": 2}
    before, plain, _ = stepped(blocks, **SGD)
    _, scaled, _ = stepped(
        blocks, **SGD, optimizer__multipliers="backbone/stem=0,backbone=.25,*/bias=2"
    )
    plain, scaled = flat(plain.variables), flat(scaled.variables)
    for name in (name for name in before if name.startswith("params")):
        factor = next((f for part, f in factors.items() if part.strip("*") in name), 1)
        moved = plain[name] - before[name]
        assert moved.any()
        np.testing.assert_allclose(scaled[name] - before[name], factor * moved, atol=2e-6)


def test_accumulation_and_rematerialisation_change_no_update(blocks):
    """Where nothing couples the images of a batch, as its statistics or its positives would."""
    apart = dict(SGD, train__frozen_norm=True, model__normalize="image")
    _, whole, metrics = stepped(blocks, 2, **apart)
    _, parts, means = stepped(blocks, 2, **apart, train__accumulate=4, model__style__remat=True)
    assert parts.step == 2
    for name in "loss", "gradient_norm", "positives":
        assert float(means[name]) == pytest.approx(float(metrics[name]), rel=1e-4)
    close = lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4)  # noqa: E731
    jax.tree.map(close, whole.variables, parts.variables)


@pytest.mark.slow
def test_they_save_memory(blocks):
    def scratch(overrides):
        deep = {"data.size": 512, "model.features": "c5", "model.backbone.depths": (2, 6, 6, 1)}
        deep |= {"model.backbone.widths": (8, 32, 128, 128), "optimizer.name": "sgd"}
        config, detector, variables, batches = prepared(blocks, **deep, **overrides)
        step = make_step(config, detector).lower(start.placed(config, variables), batches[0])
        return step.compile().memory_analysis().temp_size_in_bytes

    plain = scratch({})
    assert scratch({"train.accumulate": 4}) < 0.5 * plain
    assert scratch({"model.style.remat": True}) < 0.75 * plain


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (dict(train__freeze="backbone/stme"), "'backbone/stme' matches no .* 'backbone/stem'"),
        (dict(train__freeze="*"), "nothing to train"),
        (dict(optimizer__multipliers="body=0.1"), "multipliers: 'body' matches no variable"),
        (dict(optimizer__multipliers="backbone"), "a pattern and a factor"),
        (dict(init__names="names.txt"), "--names is for a file of weights"),
        (dict(train__accumulate=3), "multiple of 3"),
        (dict(model__style__norm_epsilon=0), "norm_epsilon above 0"),
    ],
)
def test_a_slip_stops_the_run_before_it_writes(overrides, message, blocks, tmp_path):
    with pytest.raises(UserError, match=message):
        jaxdet.train(tiny_ssd(blocks, **overrides), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("ssd", TINY_SSD | {"model.anchors.scales_per_octave": 2}),
        (
            "ssd",
            TINY_SSD
            | {
                "model.head": dict(name="plain"),
                "model.class_loss": "softmax",
                "model.anchors": "ssd",
            },
        ),
        ("mask_rcnn", TINY_RCNN | {"model.roi.shared_boxes": False}),
    ],
)
def test_classes_keep_their_columns_by_name(name, overrides):
    """Each array is filled with the numbers of its last axis, which then show where they went."""
    overrides = {
        k: v for k, v in overrides.items() if "model.head" not in overrides or "head." not in k
    }
    config = jaxdet.load_config(name, overrides)
    old, new, wider = (abstract_variables(config, detectors.build(config, n)) for n in (3, 4, 5))
    stored = jax.tree.map(lambda x: np.zeros(x.shape) + np.arange(x.shape[-1]), old)
    fresh = jax.tree.map(lambda x: np.full(x.shape, -1.0), new)
    merged = flat(transfer(fresh, "cdea", Weights("", stored, tuple("abc")), shapes(wider)))
    columns = {
        "head/class/bias": [2, -1, -1, 0, 5, -1, -1, 3] if name == "ssd" else [0, 3, -1, -1, 1],
        "head/class0/bias": [x for k in range(0, 24, 4) for x in (k, k + 3, -1, -1, k + 1)],
        "mask/bias": [2, -1, -1, 0],
    }
    if name == "mask_rcnn":
        columns["head/box/bias"] = [x for k in range(0, 12, 3) for x in (k + 2, -1, -1, k)]
    assert merged.keys() == flat(fresh).keys()
    for key, array in merged.items():
        wanted = columns.get(key.removeprefix("params/").replace("kernel", "bias"))
        assert (array == (np.arange(array.shape[-1]) if wanted is None else wanted)).all(), key
    assert any(-1 in array for array in merged.values())


def test_reordered_classes_detect_as_before(blocks, tmp_path):
    first = jaxdet.train(tiny_ssd(blocks, train__steps=60), tmp_path / "a")
    overrides = TINY_SSD | {"data.path": blocks, "init.checkpoint": tmp_path / "a"}
    overrides |= {
        "data.classes": "red,blue",
        "optimizer.learning_rate": 0,
        "train.frozen_norm": True,
    }
    status, _, err = run("--config=ssd", f"--workdir={tmp_path}/b", *flags(overrides))
    assert status == 0
    table = [line.split() for line in err.splitlines() if line.startswith("  ")]
    assert table[0] == ["loaded", "by", "class", "fresh", "skipped"]
    assert table[2] == ["head", "7", "2", "0", "0"]
    second = jaxdet.load(tmp_path / "b")
    assert (first.class_names, second.class_names) == (("blue", "red"), ("red", "blue"))
    assert json.loads((tmp_path / "b/metrics.jsonl").read_text().splitlines()[0])["step"] == 2
    [old], [new] = (
        model.predict([jaxdet.open_dataset(blocks)[0].image]) for model in (first, second)
    )
    np.testing.assert_allclose(new.scores, old.scores, atol=1e-5)
    np.testing.assert_array_equal(new.labels, 1 - old.labels)


def test_a_checkpoint_without_the_backbone_never_leaves_it_frozen_at_random(blocks, monkeypatch):
    _, _, stored, _ = prepared(blocks, model__backbone__widths=(4, 4, 4, 4))
    config, detector, _, _ = prepared(blocks, train__freeze="backbone")
    weights = Weights("", stored, config.data.class_names)
    with pytest.raises(UserError, match="random values: backbone/down3/conv/kernel"):
        start.initial_variables(config, detector, weights)

    config.init.backbone = "imagenet"
    sevens = lambda _, variables, __: jax.tree.map(lambda x: 0 * x + 7, variables)  # noqa: E731
    monkeypatch.setattr(start.pretrained, "load_backbone", sevens)
    for name, array in flat(start.initial_variables(config, detector, weights)).items():
        assert (array == 7).all() == ("/backbone/" in name)


def test_check_finds_what_would_stop_training(blocks):
    overrides = TINY_SSD | {"data.path": blocks, "optimizer.multipliers": "body=2"}
    status, _, err = run("check", "--config=ssd", *flags(overrides))
    assert (status, "'body' matches no variable" in err) == (2, True)


def test_nothing_that_fits_is_an_error():
    fresh, stored = ({"params": {"head": {"kernel": np.zeros((n, 2))}}} for n in (3, 4))
    with pytest.raises(
        UserError, match=r"no array in there fits .*kernel is \(4, 2\), not \(3, 2\)"
    ):
        transfer(fresh, "a", Weights("there", stored, ("a",)), shapes(fresh))
