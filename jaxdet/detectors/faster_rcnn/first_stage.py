"""The region proposal network: from anchors to regions that may hold an object."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int
from ml_collections import ConfigDict

from jaxdet import ops
from jaxdet.detectors.faster_rcnn.samples import draw, stage_loss, take_rows
from jaxdet.detectors.faster_rcnn.structs import Answers, Given, Outputs, Sample
from jaxdet.devices import per_image
from jaxdet.errors import UserError
from jaxdet.nets.assembly import window_of
from jaxdet.nets.backbones import FeatureMap
from jaxdet.nets.layers import Style
from jaxdet.nets.region_heads import ProposalHead
from jaxdet.ops.anchors import ANCHORS
from jaxdet.ops.pooling import neighbourhoods
from jaxdet.structs import Instances, Scalars


def _anchors_by_map(
    model: ConfigDict, maps: list[FeatureMap], canvas: tuple[int, ...]
) -> list[Float[np.ndarray, "h w a 4"]]:
    grids, strides = [m.values.shape[1:3] for m in maps], [m.stride for m in maps]
    levels = ANCHORS.bind(model.anchors)(grids, strides, canvas)
    if len({m.values.shape[-1] for m in maps}) > 1 or len({x.shape[2] for x in levels}) > 1:
        raise UserError(
            "Faster R-CNN needs maps of one width, with as many anchors in every cell. Name "
            "one map in model.features, or use a pyramid as model.neck."
        )
    return levels


def _placed(
    anchors: Float[Array, "n 4"], frame: Int[Array, "2"], rule: str, train: bool
) -> tuple[Float[Array, "n 4"], Bool[Array, "n"]]:
    """The anchors as `model.rpn.edge_anchors` leaves them, and which of them take part."""
    cut = ops.clip(anchors, window_of(frame))
    if rule == "keep":
        return anchors, jnp.ones(len(anchors), bool)
    if rule == "drop" and train:
        return anchors, (cut == anchors).all(1)
    return cut, ops.area(cut) > 0


def _counts(rpn: ConfigDict, max_detections: int, train: bool) -> tuple[int, int]:
    """The anchors of each map that enter NMS, and the proposals that are kept."""
    top_k = rpn.train_top_k if train else rpn.test_top_k
    count = rpn.train_proposals if train else rpn.test_proposals
    if rpn.grow and max_detections > 100:  # Crowded images need more.
        return max(top_k, 4 * max_detections), max(count, 2 * max_detections)
    return top_k, count


def run(
    model: ConfigDict,
    maps: list[FeatureMap],
    canvas: tuple[int, ...],
    given: Given,
    max_detections: int,
    train: bool,
) -> Outputs:
    """Called inside a module, which then owns the head."""
    rpn, values = model.rpn, [m.values for m in maps]
    levels = _anchors_by_map(model, maps, canvas)
    anchors: Any = np.concatenate([level.reshape(-1, 4) for level in levels])
    per_cell = levels[0].shape[2]
    kind = rpn.dilation, rpn.activation, rpn.two_logits
    head = ProposalHead(Style(**model.style), rpn.channels, per_cell, *kind, name="rpn")
    codes, logits = jax.tree.map(lambda *x: jnp.concatenate(x, 1), *map(head, values))
    top_k, count = _counts(rpn, max_detections, train)

    @per_image
    def propose(codes: Array, logits: Array, size: Array, frame: Array) -> Instances:
        placed, usable = _placed(anchors, frame, rpn.edge_anchors, train)
        if rpn.score_threshold:
            usable &= jax.nn.sigmoid(logits) > rpn.score_threshold
        return ops.propose(
            codes,
            jnp.where(usable, logits, -jnp.inf),
            placed,
            window_of(size),
            [level.size // 4 for level in levels],
            top_k=top_k,
            count=count,
            iou_threshold=rpn.iou_threshold,
            scales=rpn.box_scales,
            clip_first=model.scores.clip == "before_nms",
        )

    proposals = propose(*lax.stop_gradient((codes, logits)), given.sizes, given.frames)
    if given.truth is None:
        return Outputs(proposals, None)

    @per_image
    def sampled_windows(values: list[Array], given: Any) -> tuple[Sample, Array]:
        placed, usable = _placed(anchors, given.frames, rpn.edge_anchors, train)
        if rpn.inside_only:
            usable &= (ops.clip(anchors, window_of(given.sizes)) == anchors).all(1)
        sample = draw(given.keys[0], placed, usable, given.truth, matcher=model.matcher, stage=rpn)
        return sample, neighbourhoods(values, sample.rows // per_cell, rpn.dilation)

    # Only the sampled anchors have a gradient. So the head runs again on their windows alone,
    # which spares its backward pass over whole maps.
    sample, windows = sampled_windows(values, given)
    codes, logits = head(windows.reshape(len(windows), -1, *windows.shape[-2:]), stacked=True)
    own = per_cell * jnp.arange(sample.rows.shape[1]) + sample.rows % per_cell
    return Outputs(proposals, Answers(sample, take_rows(codes, own), take_rows(logits, own)))


def loss(model: ConfigDict, answers: Answers) -> tuple[Scalars, Scalars]:
    is_object = answers.sample.targets.match >= 0
    losses = optax.sigmoid_binary_cross_entropy(answers.logits, is_object)
    terms, metrics = (
        {f"rpn_{name}": value for name, value in part.items()}
        for part in stage_loss(answers, losses, model.rpn)
    )
    return terms, metrics
