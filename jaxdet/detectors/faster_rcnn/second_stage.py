"""Fast R-CNN (Girshick, 2015): from regions to a class and a better box for each."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int
from ml_collections import ConfigDict

from jaxdet import ops
from jaxdet.detectors.faster_rcnn.samples import draw, stage_loss, take_rows
from jaxdet.detectors.faster_rcnn.structs import Answers, Given, Outputs
from jaxdet.devices import per_image
from jaxdet.errors import UserError
from jaxdet.nets.assembly import window_of
from jaxdet.nets.backbones import FeatureMap
from jaxdet.nets.layers import Image, Style, Window, max_pool
from jaxdet.nets.region_heads import BOX_HEADS
from jaxdet.ops.losses import CLASS_LOSSES
from jaxdet.ops.pooling import POOLERS
from jaxdet.ops.scoring import ScoreSettings
from jaxdet.structs import Instances, Scalars


def crops(
    model: ConfigDict,
    pooler: ConfigDict,
    maps: list[FeatureMap],
    boxes: Float[Array, "b r 4"],
    frames: Int[Array, "b 2"],
) -> Image:
    """Those of all images, in one batch."""
    maps = maps[: len(model.features)]  # A neck's extra levels only propose.
    if model.roi.stretch and len(maps) > 1:
        raise UserError("model.roi.stretch is for one map in model.features, not a pyramid.")
    strides, (size, stride) = [m.stride for m in maps], model.roi.max_pool

    @per_image
    def cut(values: list[Array], boxes: Array, frame: Array) -> Image:
        if model.roi.stretch:
            last = strides[0] * ((frame - 1) // strides[0])  # Where the map's last pixel lies.
            boxes *= jnp.tile((last / frame)[::-1], 2)
        pooled = POOLERS.bind(pooler)(values, boxes, strides)
        if size == stride == 1:
            return pooled
        return max_pool(pooled, Window(size, stride, padding="valid"), Style(**model.style))

    by_image = cut([m.values for m in maps], boxes, frames)
    return by_image.reshape(-1, *by_image.shape[2:])


def _with_objects(proposals: Instances, truth: Instances) -> tuple[Array, Array]:
    """The objects' own boxes join the proposals, so that there are positives from the start."""
    real = truth.valid if truth.ignore is None else truth.valid & ~truth.ignore
    order = jnp.argsort(~real)  # Padding goes last, where it shifts no random draw.
    boxes = jnp.concatenate([proposals.boxes, truth.boxes[order]])
    return boxes, jnp.concatenate([proposals.valid, real[order]])


def run(
    model: ConfigDict,
    first: Outputs,
    maps: list[FeatureMap],
    last_stage: Callable[[Image], Image],
    given: Given,
    classes: int,
    train: bool,
) -> Outputs:
    """Called inside a module, which then owns the head."""
    roi, regions, sample = model.roi, first.regions, None
    if given.truth is not None:
        choose = per_image(functools.partial(draw, matcher=roi.matcher, stage=roi))
        candidates = regions.boxes, regions.valid
        if train and roi.add_truth:
            candidates = per_image(_with_objects)(regions, given.truth)
        sample = choose(given.keys[:, 1], *candidates, given.truth)
        if train:  # Outside training the regions, and so the detections, never see the truth.
            valid = sample.targets.class_weights > 0
            regions = Instances(sample.boxes, sample.targets.labels, valid)

    head = BOX_HEADS.bind(model.head)(Style(**model.style), classes, roi.shared_boxes, name="head")
    flat = head(crops(model, model.pooler, maps, regions.boxes, given.frames), last_stage, train)
    codes, logits = (x.reshape(*regions.valid.shape, *x.shape[1:]) for x in flat)
    outputs = Outputs(regions, first.rpn, codes, logits)
    if sample is None:
        return outputs
    if not train:
        codes, logits = take_rows(codes, sample.rows), take_rows(logits, sample.rows)
    own_class = sample.targets.labels.clip(0, codes.shape[2] - 1)[..., None, None]
    codes = jnp.take_along_axis(codes, own_class, 2)[:, :, 0]
    return outputs._replace(roi=Answers(sample, codes, logits))


def loss(model: ConfigDict, answers: Answers, classes: int) -> tuple[Scalars, Scalars]:
    wanted = jax.nn.one_hot(1 + answers.sample.targets.labels, 1 + classes)
    losses = CLASS_LOSSES.bind(model.roi.class_loss)(answers.logits, wanted)
    return stage_loss(answers, losses, model.roi)


def decode(
    model: ConfigDict, outputs: Outputs, sizes: Array, classes: int, nms: Mapping[str, Any]
) -> Instances:
    roi, scoring = model.roi, ScoreSettings(**model.scores)

    @per_image
    def detections(regions: Instances, codes: Array, logits: Array, size: Array) -> Instances:
        boxes = ops.decode_boxes(codes, regions.boxes[:, None], roi.box_scales)
        window: Any = window_of(size)
        solid = regions.valid[:, None]
        if scoring.clip == "before_nms":
            boxes, window = ops.clip(boxes, window), None
            solid &= (boxes[..., 2:] - boxes[..., :2] >= 0.01).all(-1)
        scores = jnp.where(solid, scoring.of(logits, roi.class_loss.name, classes), 0)
        boxes = boxes[:, 0] if boxes.shape[1] == 1 else boxes
        return ops.multiclass_nms(boxes, scores, window, **nms)

    return detections(outputs.regions, outputs.codes, outputs.logits, sizes)
