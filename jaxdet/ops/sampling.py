"""Choosing the anchors or proposals that count toward a loss."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxdet.ops.matching import NEGATIVE
from jaxdet.ops.suppression import nms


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
    _, positives = lax.top_k(jnp.where(match >= 0, priority, -1), len(slots))
    _, negatives = lax.top_k(jnp.where(match == NEGATIVE, priority, -1), len(slots))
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
    limit = min(max_examples or count, count)
    if boxes is None:
        order, alive = jnp.argsort(-losses)[:limit], jnp.ones(limit, bool)
    else:
        order, alive = nms(boxes, losses, iou_threshold=iou_threshold, max_output=limit)
    if negatives_per_positive is not None:
        ranked = jnp.asarray(match)[order]
        positive = alive & (ranked >= 0)
        quota = jnp.maximum(min_negatives, negatives_per_positive * positive.sum())
        alive &= positive | (jnp.cumsum(alive & (ranked == NEGATIVE)) <= quota)
    return jnp.zeros(count, bool).at[order].max(alive)
