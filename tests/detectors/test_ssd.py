import itertools

import jax
import numpy as np
import pytest

import jaxdet
from jaxdet import Instances, UserError, detectors
from jaxdet.detectors.ssd import Outputs
from jaxdet.nets.backbones import BACKBONES
from jaxdet.nets.necks import NECKS
from tests.samples import TINY_SSD, tiny_ssd


def shapes(config, size, classes=20):
    detector, images = detectors.build(config, classes), np.zeros((1, *size, 3), np.uint8)
    variables = jax.eval_shape(detector.init, jax.random.key(0), images)
    outputs, _ = jax.eval_shape(lambda v: detector.apply(v, images, None, train=False), variables)
    return outputs, sum(x.size for x in jax.tree.leaves(variables["params"]))


def test_vgg16_300_is_the_papers_network():
    outputs, parameters = shapes(jaxdet.load_config("ssd:vgg16_300"), (300, 300), classes=90)
    assert outputs.logits.shape == (1, 8732, 91)
    assert parameters == 35_641_826  # torchvision's ssd300_vgg16.


def test_retinanet_has_nine_anchors_on_five_levels():
    outputs, _ = shapes(jaxdet.load_config("retinanet"), (640, 640))
    assert outputs.logits.shape == (1, 9 * sum((640 >> level) ** 2 for level in range(3, 8)), 20)


@pytest.mark.parametrize(
    ("backbone", "neck"), list(zip(BACKBONES.choices, itertools.cycle(NECKS.choices)))
)
def test_any_backbone_fits_at_an_odd_size(backbone, neck):
    config = jaxdet.load_config(
        "ssd", {"model.backbone": backbone, "model.neck": neck, "model.head": "separable"}
    )
    outputs, _ = shapes(config, (101, 75))
    assert outputs.codes.shape == outputs.anchors.shape


def test_a_shared_head_needs_a_pyramid():
    with pytest.raises(UserError, match="maps of one width"):
        shapes(jaxdet.load_config("ssd", {"model.neck": "extra_layers"}), (64, 64))


def test_the_classic_loss_by_hand():
    """One positive, and the three hardest of four negatives."""
    detector = detectors.build(jaxdet.load_config("ssd:ssdlite"), 1)
    anchors = np.array([[[20.0 * i, 0, 20 * i + 10, 10] for i in range(5)]])
    margins = np.array([1.0, -1, 0, 2, -3])
    outputs = Outputs(np.zeros((1, 5, 4)), np.stack([0 * margins, margins], -1)[None], anchors)
    terms, _ = detector.loss(
        outputs, jax.tree.map(lambda x: x[None], Instances.of([[2, 0, 12, 10]], [0]))
    )
    assert terms["class"] == pytest.approx(np.log1p(np.exp([-1, -1, 0, 2])).sum())
    assert terms["box"] == pytest.approx(10 * 0.2 - 0.5)


def test_decoding_keeps_to_the_unpadded_image():
    anchors = np.array([[[30.0, 10, 50, 30], [10, 50, 30, 60]]])
    outputs = Outputs(np.zeros((1, 2, 4)), np.array([[[-9.0, 2], [-9, 3]]]), anchors)
    found = detectors.build(tiny_ssd(), 2).decode(outputs, np.array([[48, 40]])).take(0)
    found = found.take(found.valid)
    assert found.labels.tolist() == [1]
    np.testing.assert_allclose(found.boxes, [[30, 10, 40, 30]], atol=1e-4)  # Voting rounds.


SETTINGS = {
    "classic": {
        "model.neck": dict(name="extra_layers", widths=(8,)),
        "model.head": "plain",
        "model.anchors": dict(name="ssd", min_scale=0.4),
        "model.matcher": dict(name="bipartite", positive=0.5),
        "model.class_loss": "softmax",
        "model.class_targets": "one",
        "model.box_loss": "smooth_l1",
        "model.mining.negatives_per_positive": 3,
        "data.resize": "keep_aspect",
    },
    "lite in bfloat16": {
        "model.neck": dict(name="fpn_lite", channels=16, extra_levels=1),
        "model.head": dict(name="shared", channels=16, depth=1, separable=True),
        "model.style.dtype": "bfloat16",
        "model.nms.soft_sigma": 0.25,
        "data.resize": "letterbox",
    },
}


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.slow
@pytest.mark.tiny
def test_other_settings_learn(name, blocks, tmp_path):
    backbone = {
        key: value
        for key, value in TINY_SSD.items()
        if not key.startswith(("model.neck", "model.head"))
    }
    run = {
        "data.path": str(blocks),
        "data.augment": (),
        "train.steps": 200,
        "optimizer.learning_rate": 0.02,
    }
    model = jaxdet.train(jaxdet.load_config("ssd", backbone | run | SETTINGS[name]), tmp_path)
    assert model.evaluate(jaxdet.open_dataset(blocks)).scores["AP50"] > 0.9
    assert {x.dtype.name for x in jax.tree.leaves(model.variables)} == {"float32"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["ssd:mobilenet_v2", "ssd:ssdlite", "ssd:vgg16_300", "retinanet", "retinanet:resnet18"]
)
@pytest.mark.long
def test_every_variant_trains_and_scores(name, blocks, tmp_path):
    run = {
        "data.path": str(blocks),
        "init.backbone": "",
        "train.steps": 2,
        "train.batch_size": 2,
        "eval.batch_size": 1,
    }
    model = jaxdet.train(jaxdet.load_config(name, run), tmp_path)
    assert model.step == 2
    assert '"val/AP"' in (tmp_path / "metrics.jsonl").read_text()
