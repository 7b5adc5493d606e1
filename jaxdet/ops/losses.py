"""Losses. Each sums over the last axis alone, so that callers can weigh and mine the rows."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxdet.ops.boxes import Boxes, IoUKind, iou
from jaxdet.parts import Fraction, NonNegative, Parts, Positive

Rows = Float[Array, "... k"]
Losses = Float[Array, "..."]


def smooth_l1_loss(codes: Rows, targets: Rows, *, beta: NonNegative = 1.0) -> Losses:
    """`d**2 / (2 * beta)` within `beta` of the target, and `|d| - beta / 2` beyond.

    That is Huber's loss over `beta`; 0 gives L1. A target of NaN adds nothing.
    """
    error = jnp.where(jnp.isnan(targets), 0.0, codes - targets)
    return (optax.huber_loss(error, delta=beta) / beta if beta else jnp.abs(error)).sum(-1)


def iou_loss(boxes: Boxes, targets: Boxes, *, kind: IoUKind = "giou") -> Losses:
    return 1 - iou(boxes, targets, kind)


def softmax_loss(logits: Rows, targets: Rows, *, temperature: Positive = 1.0) -> Losses:
    return optax.softmax_cross_entropy(logits / temperature, targets)


def sigmoid_loss(logits: Rows, targets: Rows) -> Losses:
    return optax.sigmoid_binary_cross_entropy(logits, targets).sum(-1)


def focal_loss(
    logits: Rows, targets: Rows, *, alpha: Fraction | None = 0.25, gamma: NonNegative = 2.0
) -> Losses:
    """Lin et al. (2017). With targets between 0 and 1, the quality focal loss of Li et al. (2020)."""
    miss = jnp.abs(targets - jax.nn.sigmoid(logits))
    if gamma == int(gamma):
        weight = miss ** int(gamma)
    else:
        weight = jnp.maximum(miss, 1e-12) ** gamma  # Below gamma 1, the slope at 0 is infinite.
    if alpha is not None:
        weight *= jnp.where(targets > 0, alpha, 1 - alpha)
    return (weight * optax.sigmoid_binary_cross_entropy(logits, targets)).sum(-1)


BOX_LOSSES = Parts(smooth_l1=smooth_l1_loss, iou=iou_loss)
CLASS_LOSSES = Parts(softmax=softmax_loss, sigmoid=sigmoid_loss, focal=focal_loss)
