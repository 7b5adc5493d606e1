"""Losses. Each sums over the last axis alone, so that callers can weigh and mine the rows."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from jaxdet.ops.boxes import Boxes, IoUKind, iou
from jaxdet.ops.coders import Scales, decode_boxes, encode_boxes
from jaxdet.parts import Fraction, NonNegative, Parts, Positive

Rows = Float[Array, "... k"]
Losses = Float[Array, "..."]


def _total(errors: Rows) -> Losses:
    """`sum(-1)`, which a CPU is slow at over the four numbers of a box."""
    return jnp.matmul(errors, jnp.ones(errors.shape[-1], errors.dtype), precision="highest")


def smooth_l1_loss(codes: Rows, targets: Rows, *, beta: NonNegative = 1.0) -> Losses:
    """`d**2 / (2 * beta)` within `beta` of the target, and `|d| - beta / 2` beyond.

    That is Huber's loss over `beta`; 0 gives L1. A target of NaN adds nothing.
    """
    error = jnp.where(jnp.isnan(targets), 0.0, codes - targets)
    return _total(optax.huber_loss(error, delta=beta) / beta if beta else jnp.abs(error))


def l2_loss(codes: Rows, targets: Rows) -> Losses:
    return optax.l2_loss(codes, targets).sum(-1)


def iou_loss(boxes: Boxes, targets: Boxes, *, kind: IoUKind = "giou") -> Losses:
    return 1 - iou(boxes, targets, kind)


@jax.custom_jvp
def _logsumexp(logits: Rows) -> Losses:
    """Its derivative works the exponentials out again, which is quicker than storing them."""
    return jax.nn.logsumexp(logits, -1)


@_logsumexp.defjvp
def _(primals: tuple[Rows], tangents: tuple[Rows]) -> tuple[Losses, Losses]:
    total = _logsumexp(*primals)
    return total, (jnp.exp(primals[0] - total[..., None]) * tangents[0]).sum(-1)


@jax.custom_jvp
def _at_columns(logits: Rows, columns: Int[Array, "..."]) -> Losses:
    """Its gradient is no scatter, and so joins that of `_logsumexp` in one pass."""
    return jnp.take_along_axis(logits, columns[..., None], -1, mode="clip")[..., 0]


@_at_columns.defjvp
def _(primals: tuple[Rows, Array], tangents: tuple[Rows, Array]) -> tuple[Losses, Losses]:
    logits, columns = primals
    is_own = jnp.arange(logits.shape[-1]) == columns[..., None]
    return _at_columns(logits, columns), jnp.where(is_own, tangents[0], 0).sum(-1)


def softmax_loss(
    logits: Rows, targets: Rows | Int[Array, "..."], *, temperature: Positive = 1.0
) -> Losses:
    """The targets are a share for each column or, faster, the number of the one right column."""
    logits = logits / temperature
    if targets.ndim < logits.ndim and jnp.issubdtype(targets.dtype, jnp.integer):
        return _logsumexp(logits) - _at_columns(logits, targets.clip(0, logits.shape[-1] - 1))
    return optax.softmax_cross_entropy(logits, targets)


def sigmoid_loss(logits: Rows, targets: Rows) -> Losses:
    return optax.sigmoid_binary_cross_entropy(logits, targets).sum(-1)


def _power(base: Array, gamma: float) -> Array:
    # Below an exponent of 1, the slope at 0 is infinite.
    return base ** int(gamma) if gamma == int(gamma) else jnp.maximum(base, 1e-12) ** gamma


def focal_loss(
    logits: Rows, targets: Rows, *, alpha: Fraction | None = 0.25, gamma: NonNegative = 2.0
) -> Losses:
    """Lin et al. (2017), equation 5. An `alpha` of None leaves its factor out."""
    score = jax.nn.sigmoid(logits)
    weight = _power(targets * (1 - score) + (1 - targets) * score, gamma)
    if alpha is not None:
        weight *= targets * alpha + (1 - targets) * (1 - alpha)
    return (weight * optax.sigmoid_binary_cross_entropy(logits, targets)).sum(-1)


def quality_focal_loss(logits: Rows, targets: Rows, *, gamma: NonNegative = 2.0) -> Losses:
    """Li et al. (2020): the focal loss for targets between 0 and 1, least where they are met."""
    weight = _power(jnp.abs(targets - jax.nn.sigmoid(logits)), gamma)
    return (weight * optax.sigmoid_binary_cross_entropy(logits, targets)).sum(-1)


BOX_LOSSES = Parts(smooth_l1=smooth_l1_loss, l2=l2_loss, iou=iou_loss)
CLASS_LOSSES = Parts(
    softmax=softmax_loss, sigmoid=sigmoid_loss, focal=focal_loss, quality_focal=quality_focal_loss
)


def box_losses(
    section: Mapping[str, Any], codes: Rows, anchors: Boxes, targets: Boxes, scales: Scales
) -> Losses:
    """By the box loss that a config names. `smooth_l1` and `l2` compare codes; others, boxes."""
    loss = BOX_LOSSES.bind(section)
    if section["name"] in ("smooth_l1", "l2"):
        return loss(codes, encode_boxes(targets, anchors, scales))
    return loss(decode_boxes(codes, anchors, scales), targets)
