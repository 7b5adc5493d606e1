"""torchvision's detections and losses, from the same randomised weights."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jaxdet
from jaxdet.data import canvases, loader
from jaxdet.data.dataset import Example
from jaxdet.data.masks import over_box
from jaxdet.ops import sampling
from tests.golden.torchvision import record
from tests.references import recorded

pytestmark = pytest.mark.reference

TERMS = {
    "loss_objectness": "rpn_class",
    "loss_rpn_box_reg": "rpn_box",
    "loss_classifier": "class",
    "loss_box_reg": "box",
    "loss_mask": "mask",
    "classification": "class",
    "bbox_regression": "box",
}
# Mask R-CNN runs all of Faster R-CNN's code, so the quick tests do without the latter.
CASES = [
    pytest.param(name, marks=[pytest.mark.xdist_group(name), *marks])
    for name in record.MODELS
    for marks in [[pytest.mark.slow] if name == "faster_rcnn" else []]
]


def as_published(name):
    """The name in the published files, by the rules with which torchvision itself loads them."""
    name = re.sub(r"(_blocks\.\d)\.0|(rpn\.head\.conv)\.0\.0", r"\1\2", name)
    name = re.sub(r"mask_head\.(\d)\.0", lambda m: f"mask_head.mask_fcn{int(m[1]) + 1}", name)
    return re.sub(r"_head\.conv\.(\d)\.0", lambda m: f"_head.conv.{2 * int(m[1])}", name)


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp("weights")
    expected = dict(np.load(recorded(f"torchvision/{name}.npz")))
    weights = record.seeded_weights(json.loads(expected["shapes"].item()))
    if name in record.FROZEN:
        weights = {as_published(key): x for key, x in weights.items()}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    overrides = {} if name == "ssd" else {"data.size": expected["size"].tolist()}
    model = jaxdet.load(
        f"{name}:torchvision", weights=folder / "model.safetensors", overrides=overrides
    )
    (folder / "model.safetensors").unlink()
    return model, expected


@pytest.mark.parametrize("index", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_detections(case, index):
    (model, expected), image = case, record.pictures()[index]
    [found] = model.predict([image])
    boxes, scores, labels = (expected[f"{index}/{key}"] for key in ("boxes", "scores", "labels"))
    # Exempt: torchvision's one-stage detectors report boxes that clipping has emptied.
    solid = (boxes[:, 2:] > boxes[:, :2]).all(1)
    boxes, scores, labels = boxes[solid], scores[solid], labels[solid]
    assert len(boxes) >= 50
    assert scores.max() < 0.9999  # Saturated scores would tie, and torchvision breaks ties anyhow.
    assert len(found.boxes) == len(boxes) or not solid.all()
    np.testing.assert_allclose(found.scores[: len(scores)], scores, atol=1e-4, rtol=0)
    # Scores that nearly tie may change places.
    numbers = np.array(model.class_names, int)[found.labels]
    gaps = abs(boxes[:, None] - found.boxes).max(2) + (labels[:, None] != numbers)
    found = found.take(gaps.argmin(1))
    assert gaps.min(1).max() < 0.05
    np.testing.assert_allclose(found.scores, scores, atol=1e-4, rtol=0)
    if found.masks is not None:
        # A pixel whose score is within the tolerance of a half may fall either way.
        ours, wider = (
            model.paste(found.replace(masks=found.masks + 255 * nudge), image.shape)
            for nudge in (-1e-4, 1e-4)
        )
        theirs = np.unpackbits(expected[f"{index}/masks"], -1, image.shape[1]).astype(bool)
        assert theirs.any((1, 2)).sum() >= 30
        assert (ours != wider).sum() < 0.01 * theirs.sum()
        assert ((wider & theirs).sum((1, 2)) >= 0.99 * (ours | theirs).sum((1, 2))).all()


def test_losses(case, monkeypatch):
    model, expected = case
    data = model.config.data
    scenes = list(record.scenes(None if data.resize == "stretch" else data.size))
    canvas = canvases.canvas_for(scenes[0][0].shape[:2], data, pad_to=32)
    items = []
    for image, boxes, labels, masks in scenes:
        pairs = zip(masks, boxes, strict=True)
        squares = np.array([over_box(*pair, image.shape[:2], data.mask_side) for pair in pairs])
        labels = [model.class_names.index(str(label)) for label in labels]
        truth = jaxdet.Instances.of(boxes, labels, masks=squares)
        items.append(loader.place(Example("", image, truth), data, canvas)[0])
    monkeypatch.setattr(sampling, "_priorities", lambda key, n: 1 - jnp.arange(1, n + 1) / (n + 1))

    @jax.jit
    def losses(variables, batch):
        context = dict(step=0, key=jax.random.key(0))
        outputs, _ = model.detector.apply(
            variables, batch.images, batch.sizes, train=True, truth=batch.truth, **context
        )
        return model.detector.loss(outputs, batch.truth, params=variables["params"], **context)[0]

    terms = jax.tree.map(float, losses(model.variables, loader.collate(items, 5, 2)))
    wanted = {TERMS[key[5:]]: float(x) for key, x in expected.items() if key.startswith("loss/")}
    assert terms == pytest.approx(wanted, abs=1e-4)
