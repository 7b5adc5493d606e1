import json

import jax
import numpy as np
import pytest

import jaxdet
from jaxdet import UserError, detectors
from jaxdet.data import loader
from jaxdet.nets.backbones import BACKBONES
from jaxdet.nets.layers import Style
from jaxdet.nets.region_heads import ProposalHead
from jaxdet.ops.pooling import neighbourhoods
from jaxdet.training import start
from jaxdet.training.step import abstract_state, make_step
from tests.references import real_data
from tests.samples import TINY, TINY_RCNN, flags, run


def traced(blocks, overrides):
    """A training batch, and a function from it to the detector's outputs."""
    dataset = jaxdet.open_dataset(blocks)
    config = jaxdet.load_config("faster_rcnn", TINY_RCNN | overrides)
    config = start.resolve(config, dataset, {"val": dataset})
    detector, key = detectors.build(config, 2), jax.random.key(0)

    def outputs(batch):
        variables = detector.init(key, batch.images)
        context = dict(train=True, step=0, key=key, truth=batch.truth)
        return detector.apply(variables, batch.images, batch.sizes, **context)[0]

    return loader.train_batches(dataset, config)[0], outputs


def test_the_head_on_sampled_windows_equals_the_head_on_the_whole_map():
    x = jax.random.normal(jax.random.key(0), (1, 5, 6, 8))
    head, cells = ProposalHead(Style(), 8, 3), np.array([0, 29, 7, 7, 12])
    variables = head.init(jax.random.key(1), x)

    def whole(variables, x):
        rows = (3 * cells[:, None] + np.arange(3)).ravel()
        return sum((part[:, rows] ** 2).sum() for part in head.apply(variables, x))

    def windows(variables, x):
        stack = neighbourhoods([x[0]], cells).reshape(1, -1, 3, 8)
        return sum((part**2).sum() for part in head.apply(variables, stack, stacked=True))

    results = (jax.jit(jax.value_and_grad(f, (0, 1)))(variables, x) for f in (whole, windows))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-7, rtol=1e-4), *results)


@pytest.mark.slow
@pytest.mark.tiny
def test_what_the_stages_never_learn_from(blocks):
    """An ignore region is neither object nor background; nor is an anchor past the edge."""
    batch, outputs = traced(
        blocks, {"model.rpn.inside_only": True, "model.anchors.scale": 2, "data.augment": ()}
    )
    batch = batch.replace(truth=batch.truth.replace(ignore=batch.truth.labels == 0))
    found = jax.device_get(jax.jit(outputs)(batch))
    regions = batch.truth.boxes[batch.truth.ignore]
    for sample in found.rpn.sample, found.roi.sample:
        used = sample.targets.class_weights > 0
        assert set(sample.targets.labels[used]) == {-1, 1}
        covered = jax.vmap(jaxdet.ops.pairwise_coverage)(regions[:, None], sample.boxes)[:, 0]
        assert covered[used & (sample.targets.labels == -1)].max() < 0.5
        assert sample.boxes[used].min() >= 0
        assert (sample.boxes[used] <= np.tile(batch.sizes[0, ::-1], 2) + 1e-3).all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"model.features": "c2,c3", "model.neck": "none", "model.backbone.widths": "4,8,8,8"},
            "one width",
        ),
        ({"model.features": "c5", "model.head": "last_stage"}, "end at c4"),
        ({"model.roi.samples": 1}, "no positive"),
    ],
)
def test_a_network_that_cannot_work_is_refused(overrides, message, blocks):
    with pytest.raises(UserError, match=message):
        jax.eval_shape(*reversed(traced(blocks, overrides)))


@pytest.mark.slow
@pytest.mark.tiny
def test_a_dilated_resnet_is_the_strided_one_at_every_pixel():
    images = np.random.default_rng(0).integers(0, 256, (1, 64, 64, 3))
    strided = BACKBONES.find("resnet18")(Style())
    dilated = strided.clone(strides=(2, 1, 1), dilations=(1, 2, 4))
    variables = jax.jit(lambda key: strided.init(key, images, ["c5"], False))(jax.random.key(0))
    [coarse], [fine] = (
        jax.jit(lambda v, net=net: net.apply(v, images, ["c5"], False))(variables)
        for net in (strided, dilated)
    )
    assert (coarse.stride, fine.stride) == (32, 8)
    np.testing.assert_allclose(fine.values[:, ::4, ::4], coarse.values, atol=1e-2, rtol=1e-4)


@pytest.mark.slow
def test_one_map_with_the_last_stage_as_its_head_learns(blocks, tmp_path):
    c4 = {
        "model.backbone.widths": (16, 16, 16, 32),
        "model.neck": "none",
        "model.head": "last_stage",
        "model.pooler": dict(name="crop_and_resize", size=6),
        "model.roi.shared_boxes": False,
        "data.resize": "shorter_side",
        "data.size": (64, 96),
    }
    schedule = {"data.path": blocks, "train.steps": 200, "data.augment": (), "train.log_every": 50}
    model = jaxdet.train(jaxdet.load_config("faster_rcnn", TINY_RCNN | c4 | schedule), tmp_path)
    assert "down5" in model.variables["params"]["backbone"]
    dataset = jaxdet.open_dataset(blocks)
    assert model.evaluate(dataset).scores["AP50"] > 0.9

    # An image's detections do not depend on its batch, whatever shapes the others have.
    wide = dataset[0].image
    images = [wide, np.rot90(wide), dataset[1].image[:, 5:75], wide[:50]]
    for image, among in zip(images, model.predict(images, 0.1), strict=True):
        [alone] = model.predict([image], 0.1)
        assert len(alone.labels)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-3), alone, among)

    # Its first stage can be scored alone.
    status, out, _ = run("eval", f"--workdir={tmp_path}", "--config.model.proposals_only")
    assert (status, "Proposals: " in out, "AP50" in out) == (0, True, False)


@pytest.mark.slow
@pytest.mark.tiny
def test_proposals_alone_are_trained_and_scored_by_recall(blocks, tmp_path):
    overrides = {"data.path": blocks, "model.proposals_only": True, "train.steps": 100}
    model = jaxdet.train(jaxdet.load_config("faster_rcnn", TINY_RCNN | overrides), tmp_path)
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["val/proposals/R50@10"] == 1
    assert last["val/proposals/AR100"] > 0.5
    assert "head" not in model.variables["params"]
    assert run("eval", f"--workdir={tmp_path}", f"--results={tmp_path}/results.json")[0] == 2
    assert not {"val/AP", "train/loss/class"} & set(last)
    [found] = model.predict([jaxdet.open_dataset(blocks)[0].image])
    assert {model.class_names[label] for label in found.labels} == {"object"}


def test_crowded_images_get_enough_proposals():
    config = jaxdet.load_config("faster_rcnn", {"data.size": 256, "data.max_objects": 450})
    detector, images = detectors.build(config, 1), np.zeros((1, 256, 256, 3))

    def proposals(key):
        variables, sizes = detector.init(key, images), np.array([[256, 256]])
        return detector.apply(variables, images, sizes, train=False, key=key)[0].regions

    assert jax.eval_shape(proposals, jax.random.key(0)).valid.shape == (1, 1000)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *(f"faster_rcnn:{variant}" for variant in ("resnet50_dc5", "vgg16", "resnet101")),
        *(f"mask_rcnn:{variant}" for variant in ("resnet18_fpn", "resnet50_fpn")),
    ],
)
def test_every_recipe_traces_at_its_size_and_trains_when_shrunk(name, outlined, tmp_path):
    dataset = jaxdet.open_dataset(outlined)
    config = start.resolve(jaxdet.load_config(name), dataset, {"val": dataset})
    detector, batch = detectors.build(config, 2), loader.train_batches(dataset, config)[0]
    make_step(config, detector).trace(abstract_state(config, detector), batch)

    small = {"model.roi.samples": 8, "model.rpn.test_proposals": 8, "train.batch_size": 1}
    small |= {"init.backbone": "", "train.steps": 2, "eval.batch_size": 1, "data.size": (160, 192)}
    small |= {"optimizer.learning_rate": 1e-6, "data.path": outlined}
    small |= {"model.backbone.depth": 18} if "resnet" in name else {}
    status, _, err = run(f"--config={name}", f"--workdir={tmp_path}", *flags(TINY | small))
    assert status == 0, err
    assert '"val/AP"' in (tmp_path / "metrics.jsonl").read_text()


@pytest.mark.slow
@pytest.mark.long
def test_the_default_config_learns_real_data(tmp_path):
    overrides = {"data.path": real_data("bccd"), "train.steps": 300}
    model = jaxdet.train(jaxdet.load_config("faster_rcnn", overrides), tmp_path)
    assert model.evaluate(jaxdet.open_dataset(real_data("bccd"), "val")).scores["AP50"] > 0.8
