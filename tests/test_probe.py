import cv2
import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import jaxdet
from jaxdet import UserError, probe
from jaxdet.inference import restyled
from jaxdet.tracing import blank_images
from tests.references import GOLDEN

pytestmark = pytest.mark.xdist_group("probe")

TRAINED = GOLDEN / "workdirs/v1/run"


@pytest.fixture(scope="module")
def model(blocks):
    return jaxdet.load(TRAINED, overrides={"data.path": blocks})


@pytest.fixture(scope="module")
def example(blocks):
    return jaxdet.open_dataset(blocks)[0]


def decoded(picture):
    return cv2.imdecode(np.frombuffer(picture._repr_png_(), np.uint8), cv2.IMREAD_COLOR_RGB)


def test_the_summary_counts_as_by_hand_and_as_xla_does(model):
    table, plain = probe.summary(model), restyled(model, tuned=False)
    assert table.loc["backbone/stem"].tolist() == ["1x16x16x8", 48 * 8 + 16, 2 * 16 * 16 * 48 * 8]
    parts = table.loc[["backbone", "neck", "head"], ["parameters", "FLOPs"]].sum().tolist()
    assert parts == table.loc["(all)"].tolist()[1:]
    assert parts[0] == sum(x.size for x in jax.tree.leaves(model.variables["params"]))
    apply = jax.jit(lambda v, x: plain.detector.apply(v, x, None, train=False))
    with jax.default_device("cpu"):
        cost = apply.lower(jax.device_get(model.variables), blank_images(model.config))
    assert parts[1] == pytest.approx(cost.cost_analysis()["flops"], rel=0.15)


def test_activations_are_those_of_the_named_modules(model, example):
    found = probe.activations(model, example, "backbone/stem*", "head")
    stem = model.variables["params"]["backbone"]["stem"]
    assert [*found] == [
        "backbone/stem/conv",
        "backbone/stem/norm",
        "backbone/stem",
        "head",
        "head:1",
    ]
    image = (cv2.resize(example.image, (64, 64)) / 255 - (0.485, 0.456, 0.406)) / (
        0.229,
        0.224,
        0.225,
    )
    by_hand = np.tensordot(image[4:8, :4], stem["conv"]["kernel"], 3)
    np.testing.assert_allclose(found["backbone/stem/conv"][0, 1, 0], by_hand, atol=1e-4)
    with pytest.raises(UserError, match="Did you mean 'backbone'"):
        probe.activations(model, example, "backbon")


def test_gradient_norms_are_those_of_the_loss(model):
    batch, variables = probe.batch(model, 3), model.variables

    def loss(params):
        outputs, _ = model.detector.apply(
            variables | {"params": params}, batch.images, batch.sizes, train=True
        )
        return sum(model.detector.loss(outputs, batch.truth)[0].values())

    gradients = flatten_dict(jax.jit(jax.grad(loss))(variables["params"])["neck"]).values()
    norm = np.sqrt(sum(np.square(x).sum() for x in gradients))
    assert probe.gradient_norms(model, batch, depth=1).loc["neck", "gradient"] == pytest.approx(
        norm, rel=1e-3
    )


def test_the_difference_finds_what_moved(model):
    other = jaxdet.load(TRAINED)
    other.variables["params"]["head"]["box"]["bias"] += 1.5
    change = probe.difference(TRAINED, other)["change"]
    assert change[change > 0].to_dict() == pytest.approx({"params/head/box": 3, "(all)": 3})
    with pytest.raises(UserError, match="not of one network"):
        probe.difference(model, GOLDEN / "workdirs/v1_yolo/run")


def test_trees_and_tables(model):
    state, batch = probe.state(TRAINED), probe.batch(model)
    assert (state.step, state.optimizer.hyperparams["learning_rate"]) == (200, np.float32(0.02))
    assert probe.metrics(TRAINED).loc[200, "train/AP50"] > 0.9
    for value, word in (
        (state.optimizer.hyperparams, "clip_norm"),
        (batch, "boxes"),
        (probe.outputs(model, batch), "logits"),
        (model.config, "seed"),
    ):
        assert word in repr(probe.tree(value))
    assert "<treescope-container" in probe.tree(batch.sizes)._repr_html_()


def test_pictures(model, example, blocks, tmp_path):
    plain = cv2.resize(example.image, (480, 360))
    for picture in example, probe.show(example), probe.detections(model, example.image):
        assert 0.01 < (decoded(picture) != plain).any(-1).mean() < 0.3
    pictures = [
        probe.show(jaxdet.open_dataset(blocks), count=5),
        probe.show(probe.batch(model)),
        probe.filters(model),
        probe.filters(model, "backbone/down3"),
        probe.feature_maps(model, example, "neck"),
    ]
    assert all(decoded(picture).std() > 20 for picture in pictures)
    pictures[0].save(tmp_path / "a.png")
    assert cv2.imread(str(tmp_path / "a.png")).shape[:2] == (2 * 244, 4 * 324)
