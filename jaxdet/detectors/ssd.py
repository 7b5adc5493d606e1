"""The single-shot detector: SSD (Liu et al., 2016), SSDLite and RetinaNet (Lin et al., 2017).

A backbone and a neck make feature maps; a head predicts a box and classes for each anchor.
"""

import functools
import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from jax import lax
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from jaxdet import ops
from jaxdet.conventions import detection_limit
from jaxdet.nets.backbones import BACKBONES, FeatureMap
from jaxdet.nets.heads import HEADS, Branch
from jaxdet.nets.layers import Style
from jaxdet.nets.necks import NECKS
from jaxdet.ops.anchors import ANCHORS
from jaxdet.ops.losses import BOX_LOSSES, CLASS_LOSSES
from jaxdet.ops.matching import MATCHERS
from jaxdet.parts import Fraction, Natural, NonNegative, Positive, Settings
from jaxdet.structs import Detector, Instances, Scalars, Variables


class MiningSettings(Settings):
    negatives_per_positive: NonNegative = 0.0  # 0: no mining; every negative counts.
    min_negatives: Natural = 3  # In each image, so that one with no objects still teaches.


class NMSSettings(Settings):
    iou_threshold: Fraction = 0.5
    score_threshold: Fraction = 0.01
    max_detections: Natural = 0  # 0: 100, or more where the data has more objects in an image.
    max_per_class: Natural = 0  # 0: no limit but `max_detections`.
    class_agnostic: bool = False
    soft_sigma: NonNegative = 0.0  # Above 0: soft NMS.


class ModelSettings(Settings):
    name: str = "ssd"
    style: Style = Style()
    backbone: Annotated[Any, BACKBONES.check] = "small"
    features: Annotated[tuple[str, ...], pydantic.Field(min_length=1)] = ("c3", "c4", "c5")
    neck: Annotated[Any, NECKS.check] = "extra_layers"
    head: Annotated[Any, HEADS.check] = "plain"
    anchors: Annotated[Any, ANCHORS.check] = "ssd"
    box_scales: tuple[Positive, Positive, Positive, Positive] = (10.0, 10.0, 5.0, 5.0)
    matcher: Annotated[Any, MATCHERS.check] = "argmax"
    class_loss: Annotated[Any, CLASS_LOSSES.check] = "focal"
    # `iou`: a positive's target is the IoU of its predicted box, so scores rank boxes by their fit.
    class_targets: Literal["one", "iou"] = "one"
    box_loss: Annotated[Any, BOX_LOSSES.check] = "smooth_l1"
    box_weight: NonNegative = 1.0
    mining: MiningSettings = MiningSettings()
    nms: NMSSettings = NMSSettings()
    vote_iou: Fraction = 0.0  # Above 0: box voting after NMS, among boxes that overlap so much.


class Outputs(NamedTuple):
    codes: Float[Array, "b n 4"]
    logits: Float[Array, "b n c"]  # Under a softmax, a column for the background comes first.
    anchors: Float[Array, "b n 4"]


def _feature_maps(model: ConfigDict, images: Array, train: bool) -> Sequence[FeatureMap]:
    """Called inside a module, which then owns the backbone and the neck."""
    style = Style(**model.style)
    maps = BACKBONES.bind(model.backbone)(style, name="backbone")(images, model.features, train)
    return NECKS.bind(model.neck)(style, name="neck")(maps, train)


def anchor_grids(config: ConfigDict) -> tuple[list[tuple[int, int]], list[int]]:
    """The rows and columns, and the stride, of each map that `model.anchors` covers."""
    found: list[FeatureMap] = []

    class Probe(nn.Module):
        @nn.compact
        def __call__(self) -> None:
            found.extend(_feature_maps(config.model, jnp.zeros((1, *config.data.size, 3)), False))

    jax.eval_shape(Probe().init, jax.random.key(0))
    return [(m.values.shape[1], m.values.shape[2]) for m in found], [m.stride for m in found]


class Network(nn.Module):
    model: ConfigDict
    classes: Branch

    @nn.compact
    def __call__(self, images: Array, train: bool) -> Outputs:
        model, style = self.model, Style(**self.model.style)
        maps = _feature_maps(model, images, train)
        grids, strides = [m.values.shape[1:3] for m in maps], [m.stride for m in maps]
        anchors = ANCHORS.bind(model.anchors)(grids, strides, images.shape[1:3])
        per_cell = [level.shape[2] for level in anchors]
        head = HEADS.bind(model.head)(
            style, (Branch("box", 4), self.classes), per_cell, name="head"
        )
        codes, logits = head([m.values for m in maps], train)
        flat = np.concatenate([level.reshape(-1, 4) for level in anchors])
        return Outputs(codes, logits, jnp.broadcast_to(flat, codes.shape))


def build(config: ConfigDict, num_classes: int) -> Detector:
    model = config.model
    softmax = model.class_loss.name == "softmax"
    # Sigmoid scores start at 0.01, or the many negatives swamp the first steps.
    classes = (
        Branch("class", num_classes + 1) if softmax else Branch("class", num_classes, -math.log(99))
    )
    network = Network(model, classes)
    limit = model.nms.max_detections or detection_limit(config.data.max_objects)
    nms = {**model.nms, "max_detections": limit}

    def init(key: Array, images: Array) -> Variables:
        return dict(network.init(key, images, False))

    def apply(
        variables: Variables, images: Array, sizes: Array, *, train: bool, **_: Any
    ) -> tuple[Outputs, Variables]:
        outputs, state = network.apply(variables, images, train, mutable=["batch_stats"])
        return outputs, dict(state)

    def loss(outputs: Outputs, truth: Instances, **_: Any) -> tuple[Scalars, Scalars]:
        assign = functools.partial(ops.assign_targets, matcher=MATCHERS.bind(model.matcher))
        targets = jax.vmap(assign)(outputs.anchors, truth)
        boxes = ops.decode_boxes(outputs.codes, outputs.anchors, model.box_scales)
        fit = lax.stop_gradient(ops.iou(boxes, targets.boxes))

        box_loss = BOX_LOSSES.bind(model.box_loss)
        if model.box_loss.name == "smooth_l1":
            box_losses = box_loss(
                outputs.codes, ops.encode_boxes(targets.boxes, outputs.anchors, model.box_scales)
            )
        else:
            box_losses = box_loss(boxes, targets.boxes)

        wanted = jax.nn.one_hot(targets.labels, num_classes)
        if model.class_targets == "iou":
            wanted *= fit[..., None]
        if softmax:
            wanted = jnp.concatenate([1 - wanted.sum(-1, keepdims=True), wanted], -1)
        class_losses = CLASS_LOSSES.bind(model.class_loss)(outputs.logits, wanted)
        class_losses *= targets.class_weights
        if model.mining.negatives_per_positive:
            mine: Any = functools.partial(ops.mine_hard_examples, **model.mining)
            class_losses *= jax.vmap(mine)(lax.stop_gradient(class_losses), targets.match)

        positives = targets.box_weights.sum()
        divisor = jnp.maximum(positives, 1)
        terms = {
            "class": class_losses.sum() / divisor,
            "box": model.box_weight * (box_losses * targets.box_weights).sum() / divisor,
        }
        metrics = {
            "positives": positives / len(boxes),
            "iou": (fit * targets.box_weights).sum() / divisor,
        }
        return terms, metrics

    @jax.vmap
    def decode(outputs: Outputs, size: Array) -> Instances:
        window = jnp.array([0, 0, size[1], size[0]], jnp.float32)
        boxes = ops.clip(ops.decode_boxes(outputs.codes, outputs.anchors, model.box_scales), window)
        scores = (
            jax.nn.softmax(outputs.logits)[:, 1:] if softmax else jax.nn.sigmoid(outputs.logits)
        )
        scores = jnp.where(ops.area(boxes)[:, None] > 0, scores, 0)
        found = ops.multiclass_nms(boxes, scores, **nms)
        return ops.vote_boxes(found, boxes, scores, model.vote_iou) if model.vote_iou else found

    return Detector(init, apply, loss, decode)
