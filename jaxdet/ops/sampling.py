"""Choosing the anchors that count toward a loss."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdet.ops.matching import NEGATIVE
from jaxdet.ops.suppression import nms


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
