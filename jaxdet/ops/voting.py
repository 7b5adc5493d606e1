"""Box voting, which refines what NMS has kept."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxdet.ops.boxes import pairwise_iou
from jaxdet.ops.platforms import any_image
from jaxdet.structs import Instances

_TILE = 256


def vote_boxes(
    found: Instances, boxes: Float[Array, "n 4"], scores: Float[Array, "n c"], iou_threshold: float
) -> Instances:
    """Move each detection to the mean of the candidates that overlap it by `iou_threshold` or more.

    Box voting (Gidaris and Komodakis, 2015), weighted by the square of the score for its class.
    """
    boxes, by_class = jnp.asarray(boxes), jnp.asarray(scores).T

    def vote(own: Float[Array, "k 4"], labels: Int[Array, "k"]) -> Float[Array, "k 4"]:
        near = pairwise_iou(own, boxes) >= iou_threshold
        weights = jnp.where(near, jnp.square(by_class[labels]), 0)
        total = weights.sum(1, keepdims=True)
        mean = jnp.dot(weights, boxes, precision="highest") / jnp.where(total > 0, total, 1)
        return jnp.where(total > 0, mean, own)

    if (count := len(found.boxes)) <= _TILE:
        return found.replace(boxes=vote(found.boxes, found.labels))

    # Thousands of detections against every anchor would not fit in memory, and most are padding.
    def next_tile(state: tuple[Array, Array]) -> tuple[Array, Array]:
        start, voted = state
        rows = (lax.dynamic_slice_in_dim(x, start, _TILE) for x in (found.boxes, found.labels))
        return start + _TILE, lax.dynamic_update_slice_in_dim(voted, vote(*rows), start, 0)

    end = jnp.where(found.valid, 1 + jnp.arange(count), 0).max()
    start = jnp.int32(0), jnp.asarray(found.boxes)
    _, voted = lax.while_loop(lambda state: any_image(state[0] < end), next_tile, start)
    return found.replace(boxes=voted)
