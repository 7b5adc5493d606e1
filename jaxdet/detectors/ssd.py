"""The single-shot detector: SSD (Liu et al., 2016), SSDLite and RetinaNet (Lin et al., 2017).

A backbone and a neck make feature maps; a head predicts a box and classes for each anchor.
"""

import functools
from typing import Annotated, Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int
from ml_collections import ConfigDict

from jaxdet import ops
from jaxdet.nets.assembly import RARE_LOGIT, MapNames, init_and_apply, nms_settings, window_of
from jaxdet.nets.backbones import BACKBONES
from jaxdet.nets.features import anchor_grids, feature_maps
from jaxdet.nets.heads import HEADS, Branch
from jaxdet.nets.layers import Style, StyleChanges, style_of
from jaxdet.nets.necks import NECKS
from jaxdet.ops.anchors import ANCHORS
from jaxdet.ops.losses import BOX_LOSSES, CLASS_LOSSES, box_losses
from jaxdet.ops.matching import MATCHERS
from jaxdet.ops.sampling import MiningSettings
from jaxdet.ops.scoring import ScoreSettings
from jaxdet.ops.suppression import NMSSettings
from jaxdet.parts import Fraction, Natural, NonNegative, Positive, Settings
from jaxdet.structs import Detector, Instances, Scalars

__all__ = ["ModelSettings", "anchor_grids", "build"]


class TopKSettings(Settings):
    """The candidates that enter NMS. 0: all."""

    per_map: Natural = 0  # Pairs of an anchor and a class.
    per_class: Natural = 0


class ModelSettings(Settings):
    name: str = "ssd"
    style: Style = Style()
    backbone_style: StyleChanges = {}
    head_style: StyleChanges = {}
    backbone: Annotated[Any, BACKBONES.check] = "small"
    features: MapNames = ("c3", "c4", "c5")
    neck: Annotated[Any, NECKS.check] = "extra_layers"
    head: Annotated[Any, HEADS.check] = "plain"
    anchors: Annotated[Any, ANCHORS.check] = "ssd"
    box_scales: tuple[Positive, Positive, Positive, Positive] = (10.0, 10.0, 5.0, 5.0)
    matcher: Annotated[Any, MATCHERS.check] = "argmax"
    class_loss: Annotated[Any, CLASS_LOSSES.check] = "focal"
    # `iou`: a positive's target is the IoU of its predicted box, so scores rank boxes by their fit.
    class_targets: Literal["one", "iou"] = "one"
    # Sigmoids need no column for the background. The TF API has one, with this target at negatives.
    background: Literal["none", "zero", "one"] = "none"
    class_weight: NonNegative = 1.0
    negative_weight: NonNegative = 1.0
    box_loss: Annotated[Any, BOX_LOSSES.check] = "smooth_l1"
    box_weight: NonNegative = 1.0
    mining: MiningSettings = MiningSettings()
    # Losses are divided by the positives of the whole batch, or by each image's own.
    normalize: Literal["batch", "image", "none"] = "batch"
    scores: ScoreSettings = ScoreSettings()
    top_k: TopKSettings = TopKSettings()
    nms: NMSSettings = NMSSettings()
    vote_iou: Fraction = 0.0  # Above 0: box voting after NMS, among boxes that overlap so much.


class Outputs(struct.PyTreeNode):
    codes: Float[Array, "b n 4"]
    logits: Float[Array, "b n c"]  # A column for the background, if there is one, comes first.
    anchors: Float[Array, "b n 4"]
    per_map: tuple[int, ...] = struct.field(pytree_node=False, default=())  # The anchors of each.


class Network(nn.Module):
    model: ConfigDict
    classes: Branch

    @nn.compact
    def __call__(self, images: Array, train: bool) -> Outputs:
        model, style = self.model, style_of(self.model, "head")
        maps, _ = feature_maps(model, images, train)
        grids, strides = [m.values.shape[1:3] for m in maps], [m.stride for m in maps]
        anchors = ANCHORS.bind(model.anchors)(grids, strides, images.shape[1:3])
        per_cell = [level.shape[2] for level in anchors]
        head = HEADS.bind(model.head)(
            style, (Branch("box", 4), self.classes), per_cell, name="head"
        )
        codes, logits = head([m.values for m in maps], train)
        flat = np.concatenate([level.reshape(-1, 4) for level in anchors])
        per_map = tuple(level.size // 4 for level in anchors)
        return Outputs(codes, logits, jnp.broadcast_to(flat, codes.shape), per_map)


def build(config: ConfigDict, num_classes: int) -> Detector:
    model = config.model
    softmax = model.class_loss.name == "softmax"
    background = "one" if softmax else model.background
    columns = num_classes + (background != "none")
    init, apply = init_and_apply(
        Network(model, Branch("class", columns, 0.0 if softmax else RARE_LOGIT))
    )
    mining, scoring = MiningSettings(**model.mining), ScoreSettings(**model.scores)
    nms = nms_settings(config)

    def wanted(labels: Int[Array, "b n"], fit: Float[Array, "b n"]) -> Array:
        """The class loss's targets. A label of -1 is the background."""
        own, column = columns - num_classes + labels, jnp.arange(columns)
        if softmax and model.class_targets == "one":
            return own
        share = ((labels >= 0) * (fit if model.class_targets == "iou" else 1.0))[..., None]
        shares = jnp.where(column == own[..., None], share, 0)
        return shares + jnp.where(column == 0, 1 - share, 0) if background == "one" else shares

    def loss(outputs: Outputs, truth: Instances, **_: Any) -> tuple[Scalars, Scalars]:
        assign = functools.partial(
            ops.assign_targets,
            matcher=MATCHERS.bind(model.matcher),
            negative_weight=model.negative_weight,
        )
        targets = jax.vmap(assign)(outputs.anchors, truth)
        boxes = ops.decode_boxes(outputs.codes, outputs.anchors, model.box_scales)
        fit = lax.stop_gradient(ops.iou(boxes, targets.boxes))

        errors = box_losses(
            model.box_loss, outputs.codes, outputs.anchors, targets.boxes, model.box_scales
        )
        errors *= model.box_weight * targets.box_weights

        class_losses = CLASS_LOSSES.bind(model.class_loss)(
            outputs.logits, wanted(targets.labels, fit)
        )
        class_losses *= model.class_weight * targets.class_weights
        chosen = mining.chosen(class_losses, errors, targets.match, boxes)

        positives = targets.box_weights.sum()
        divisor = jnp.maximum(positives, 1)

        def mean(losses: Float[Array, "b n"]) -> Array:
            if model.normalize != "image":
                return losses.sum() / (divisor if model.normalize == "batch" else 1)
            return (losses.sum(1) / jnp.maximum(targets.box_weights.sum(1), 1)).mean()

        terms = {"class": mean(chosen * class_losses), "box": mean(chosen * errors)}
        metrics = {
            "positives": positives / len(boxes),
            "iou": (fit * targets.box_weights).sum() / divisor,
        }
        return terms, metrics

    @jax.vmap
    def decode(outputs: Outputs, size: Array) -> Instances:
        window = window_of(size)
        whole = ops.decode_boxes(outputs.codes, outputs.anchors, model.box_scales)
        boxes = ops.clip(whole, window)
        scores = scoring.of(outputs.logits, model.class_loss.name, num_classes)
        floor = 0 if model.vote_iou else nms["score_threshold"]  # Lower scores still vote.
        if k := model.top_k.per_map:
            parts = jnp.split(scores, np.cumsum(outputs.per_map[:-1], dtype=int))
            kept = [ops.keep_top_k(x.ravel(), k, floor).reshape(x.shape) for x in parts]
            scores = jnp.concatenate(kept)
        by_class = scores.T
        if k := model.top_k.per_class:
            by_class = ops.keep_top_k(by_class, k, floor)
        if scoring.clip == "after_nms":
            scores = by_class.T
            found = ops.multiclass_nms(whole, scores, window, **nms)
        else:
            scores = jnp.where(ops.area(boxes) > 0, by_class, 0).T
            found = ops.multiclass_nms(boxes, scores, **nms)
        return ops.vote_boxes(found, boxes, scores, model.vote_iou) if model.vote_iou else found

    return Detector(init, apply, loss, decode)
