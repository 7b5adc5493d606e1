"""Choosing the anchors or proposals that count toward a loss."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxdet.devices import per_image
from jaxdet.ops.matching import NEGATIVE
from jaxdet.ops.ranking import ahead_of, top_k
from jaxdet.ops.suppression import nms
from jaxdet.parts import Fraction, Natural, NonNegative, Settings


class MiningSettings(Settings):
    """A config's `mining`. With the defaults there is none, and every example counts."""

    negatives_per_positive: NonNegative = 0.0  # 0: any number.
    min_negatives: Natural = 3  # In each image, so that one with no objects still teaches.
    max_examples: Natural = 0  # In each image. 0: any number.
    iou_threshold: Fraction = 1.0  # Below 1: of boxes that overlap more, only the hardest counts.
    by: Literal["class", "box", "both"] = "class"  # The loss that ranks them.

    def chosen(
        self,
        class_losses: Float[Array, "b n"],
        box_losses: Float[Array, "b n"],
        match: Int[Array, "b n"],
        boxes: Float[Array, "b n 4"],
    ) -> Bool[Array, "b n"] | bool:
        if not (self.negatives_per_positive or self.max_examples or self.iou_threshold < 1):
            return True
        losses = {"class": class_losses, "box": box_losses, "both": class_losses + box_losses}
        mine = functools.partial(
            mine_hard_examples,
            negatives_per_positive=self.negatives_per_positive or None,
            min_negatives=self.min_negatives,
            max_examples=self.max_examples,
            iou_threshold=self.iou_threshold,
        )
        rows = losses[self.by], match, boxes if self.iou_threshold < 1 else None
        return per_image(mine)(*lax.stop_gradient(rows))


def _priorities(key: Array, count: int) -> Float[Array, "count"]:
    """In [0, 1). JAX draws entry `i` from the key and `i` alone, so more padding changes none."""
    return jax.random.uniform(key, (count,))


def balanced_sample(
    key: Array, match: Int[Array, "n"], *, count: int = 256, positive_share: float = 0.5
) -> tuple[Int[Array, "count"], Bool[Array, "count"]]:
    """Random positives, up to their share of `count`, and then negatives (Girshick, 2015).

    Gives their indices, positives first, and which entries are real: a shortfall stays unfilled.
    There are no more entries than rows.
    """
    priority, slots = _priorities(key, len(match)), jnp.arange(min(count, len(match)))
    _, positives = top_k(jnp.where(match >= 0, priority, -1), len(slots))
    _, negatives = top_k(jnp.where(match == NEGATIVE, priority, -1), len(slots))
    taken = jnp.minimum((match >= 0).sum(), int(count * positive_share))
    valid = slots < taken + (match == NEGATIVE).sum()
    return jnp.where(valid, jnp.where(slots < taken, positives, negatives[slots - taken]), 0), valid


def mine_hard_examples(
    losses: Float[Array, "n"],
    match: Int[Array, "n"],
    boxes: Float[Array, "n 4"] | None = None,
    *,
    negatives_per_positive: float | None = 3.0,
    min_negatives: int = 0,
    max_examples: int | None = None,
    iou_threshold: float = 0.99,
) -> Bool[Array, "n"]:
    """The positives, and the negatives of highest loss in a fixed ratio to them (Liu et al., 2016).

    Only the hardest `max_examples` take part, after NMS on `boxes` if they are given (Shrivastava
    et al., 2016). Ignored anchors may be chosen, but use up none of the negatives' share.
    """
    count = len(losses)
    limit, alive = min(max_examples or count, count), jnp.ones(count, bool)
    if boxes is not None:
        order, real = nms(boxes, losses, iou_threshold=iou_threshold, max_output=limit)
        alive = jnp.zeros(count, bool).at[order].max(real)
    elif limit < count:
        alive = ahead_of(losses, alive, jnp.int32(limit))
    if negatives_per_positive is None:
        return alive
    positive = alive & (match >= 0)
    quota = jnp.maximum(min_negatives, negatives_per_positive * positive.sum()).clip(max=count)
    return positive | alive & ahead_of(losses, alive & (match == NEGATIVE), quota.astype(jnp.int32))
