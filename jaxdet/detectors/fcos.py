"""FCOS (Tian et al., 2019; 2022): each cell of a pyramid predicts its distances to a box's sides.

There are no anchors. An object goes to the cells near its centre, on the level that suits its size.
"""

import functools
import math
from typing import Annotated, Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int
from ml_collections import ConfigDict

from jaxdet import ops
from jaxdet.errors import UserError
from jaxdet.nets.assembly import RARE_LOGIT, MapNames, init_and_apply, nms_settings, window_of
from jaxdet.nets.backbones import BACKBONES, FeatureMap
from jaxdet.nets.features import feature_maps
from jaxdet.nets.heads import HEADS, Branch
from jaxdet.nets.layers import Style, style_of
from jaxdet.nets.necks import NECKS
from jaxdet.ops.boxes import Boxes, IoUKind, centers_and_sizes
from jaxdet.ops.losses import CLASS_LOSSES
from jaxdet.ops.suppression import NMSSettings
from jaxdet.parts import NonNegative, Positive, Settings
from jaxdet.structs import Detector, Instances, Scalars


class ModelSettings(Settings):
    name: str = "fcos"
    style: Style = Style()
    backbone: Annotated[Any, BACKBONES.check] = "small"
    features: MapNames = ("c3", "c4", "c5")
    neck: Annotated[Any, NECKS.check] = "fpn"
    head: Annotated[Any, HEADS.check] = "shared"
    radius: Positive = 1.5  # In strides: how far from an object's centre its cells lie.
    reach: Positive = 8.0  # In strides: a level takes distances from half of this up to this.
    class_loss: Annotated[Any, CLASS_LOSSES.check] = "focal"
    box_loss: IoUKind = "giou"
    box_weight: NonNegative = 1.0
    nms: NMSSettings = NMSSettings(iou_threshold=0.6, score_threshold=0.05)


class Outputs(NamedTuple):
    cells: Float[Array, "b n 4"]  # Squares of one stride, around the points that predict.
    boxes: Float[Array, "b n 4"]
    logits: Float[Array, "b n c"]
    centerness: Float[Array, "b n"]  # A logit.


class Network(nn.Module):
    model: ConfigDict
    classes: int

    @nn.compact
    def __call__(self, images: Array, train: bool) -> Outputs:
        maps, _ = feature_maps(self.model, images, train)
        classes = Branch("class", self.classes, RARE_LOGIT)
        branches = Branch("box", 4, math.log(2)), classes, Branch("centerness", 1)
        head = HEADS.bind(self.model.head)(
            style_of(self.model, "head"), branches, [1] * len(maps), name="head"
        )
        codes, logits, centerness = head([m.values for m in maps], train)
        cells = jnp.asarray(np.concatenate([_cells(m) for m in maps]))
        points, strides = centers_and_sizes(cells)
        before, after = jnp.split(jnp.exp(jnp.minimum(codes, 8)), 2, -1)
        boxes = jnp.concatenate([points - strides * before, points + strides * after], -1)
        return Outputs(jnp.broadcast_to(cells, boxes.shape), boxes, logits, centerness[..., 0])


def _cells(level: FeatureMap) -> np.ndarray:
    y, x = np.indices(level.values.shape[1:3], np.float32).reshape(2, -1)
    return level.stride * np.column_stack([x, y, x + 1, y + 1])


def _distances(cells: Boxes, boxes: Boxes) -> list[Array]:
    """From each cell's centre to the left, top, right and bottom. Negative outside."""
    x, y = (cells[..., 0] + cells[..., 2]) / 2, (cells[..., 1] + cells[..., 3]) / 2
    return [x - boxes[..., 0], y - boxes[..., 1], boxes[..., 2] - x, boxes[..., 3] - y]


def _centerness(cells: Boxes, boxes: Boxes) -> Array:
    """Equation 3: it is 1 at the centre of a box, and falls towards 0 at its sides."""
    left, top, right, bottom = (distance.clip(0.5) for distance in _distances(cells, boxes))
    across = jnp.minimum(left, right) / jnp.maximum(left, right)
    return jnp.sqrt(across * jnp.minimum(top, bottom) / jnp.maximum(top, bottom))


def _assign(model: ConfigDict, cells: Float[Array, "n 4"], truth: Instances) -> ops.Targets:
    def claims(boxes: Float[Array, "g 4"], cells: Float[Array, "n 4"]) -> Float[Array, "g n"]:
        """0 where an object may not have a cell. Of those that may, the smallest bids most."""
        left, top, right, bottom = _distances(cells, boxes[:, None])
        stride = cells[:, 2] - cells[:, 0]
        across, down = abs(left - right) / 2, abs(top - bottom) / 2
        # An object that is thinner than a stride still has the cells that hold its centre line.
        near = (across <= stride / 2) | (jnp.minimum(left, right) > 0)
        near &= (down <= stride / 2) | (jnp.minimum(top, bottom) > 0)
        near &= jnp.maximum(across, down) < model.radius * stride
        farthest = jnp.maximum(jnp.maximum(left, right), jnp.maximum(top, bottom)) / stride
        suits = (farthest > model.reach / 2) | (stride == stride.min())
        suits &= (farthest <= model.reach) | (stride == stride.max())
        return jnp.where(near & suits, 1 / (1 + ops.area(boxes)[:, None]), 0)

    def matcher(boxes: Array, cells: Array, valid: Array) -> Array:
        return ops.argmax_match(
            boxes, cells, valid, claims, positive=1e-12, negative=1e-12, force=False
        )

    return ops.assign_targets(cells, truth, matcher=matcher)


def matches(
    config: ConfigDict, outputs: Outputs, truth: Instances
) -> tuple[Boxes, Int[Array, "n"]]:
    return outputs.cells, _assign(config.model, outputs.cells, truth).match


def build(config: ConfigDict, num_classes: int) -> Detector:
    model, nms = config.model, nms_settings(config)
    if model.class_loss.name == "softmax":
        raise UserError("FCOS has no background class for a softmax. Use another model.class_loss.")
    init, apply = init_and_apply(Network(model, num_classes))

    def loss(outputs: Outputs, truth: Instances, **_: Any) -> tuple[Scalars, Scalars]:
        targets = jax.vmap(functools.partial(_assign, model))(outputs.cells, truth)
        centerness = _centerness(outputs.cells, targets.boxes)

        def mean(losses: Float[Array, "b n"], weights: Float[Array, "b n"]) -> Array:
            return (losses * weights).sum() / jnp.maximum(weights.sum(), 1e-6)

        positive, wanted = targets.box_weights, jax.nn.one_hot(targets.labels, num_classes)
        class_losses = CLASS_LOSSES.bind(model.class_loss)(outputs.logits, wanted)
        errors = ops.iou_loss(outputs.boxes, targets.boxes, kind=model.box_loss)
        off_center = optax.sigmoid_binary_cross_entropy(outputs.centerness, centerness)
        terms = {
            "class": (class_losses * targets.class_weights).sum() / jnp.maximum(positive.sum(), 1),
            "box": model.box_weight * mean(errors, positive * centerness),
            "centerness": mean(off_center, positive),
        }
        fit = mean(ops.iou(outputs.boxes, targets.boxes), positive)
        return terms, {"positives": positive.sum() / len(positive), "iou": fit}

    @jax.vmap
    def decode(outputs: Outputs, size: Array) -> Instances:
        boxes = ops.clip(outputs.boxes, window_of(size))
        scores = jnp.sqrt(nn.sigmoid(outputs.logits) * nn.sigmoid(outputs.centerness)[:, None])
        scores = jnp.where(ops.area(boxes)[:, None] > 0, scores, 0)
        return ops.multiclass_nms(boxes, scores, **nms)

    return Detector(init, apply, loss, decode)
