"""Target assignment: what each anchor should predict, and how much that counts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdet.ops.boxes import pairwise_coverage
from jaxdet.ops.matching import IGNORED, NEGATIVE, Matcher, argmax_match, best_pairs
from jaxdet.structs import Instances


class Targets(NamedTuple):
    match: Int[Array, "n"]  # A row of the truth, NEGATIVE or IGNORED.
    labels: Int[Array, "n"]  # -1 without a match, which `one_hot` turns into zeros.
    boxes: Float[Array, "n 4"]  # Without a match, the anchor itself: its code is 0.
    class_weights: Float[Array, "n"]
    box_weights: Float[Array, "n"]


def assign_targets(
    anchors: Float[Array, "n 4"],
    truth: Instances,
    weights: Float[Array, "g"] | None = None,
    *,
    matcher: Matcher = argmax_match,
    negative_weight: float = 1.0,
    ignore_coverage: float = 0.5,
) -> Targets:
    """Match anchors to objects, whose `weights` default to 1.

    An ignore region matches nothing. It excuses from being negative the anchors that it would have
    matched, and those that have `ignore_coverage` or more of their area in it.
    """
    if len(truth.boxes) == 0:  # An empty array cannot be indexed.
        truth, weights = jax.tree.map(
            lambda x: jnp.pad(x, [(0, 1)] + [(0, 0)] * (x.ndim - 1)), (truth, weights)
        )
    if truth.ignore is None:
        match = matcher(truth.boxes, anchors, truth.valid)
    else:
        match = matcher(truth.boxes, anchors, truth.valid & ~truth.ignore)
        regions = truth.valid & truth.ignore
        covered = best_pairs(truth.boxes, anchors, regions, pairwise_coverage).of_anchor
        excused = (covered >= ignore_coverage) | (matcher(truth.boxes, anchors, regions) >= 0)
        match = jnp.where((match == NEGATIVE) & excused, IGNORED, match)
    positive, row = match >= 0, jnp.maximum(match, 0)
    box_weights = jnp.where(positive, 1.0 if weights is None else jnp.asarray(weights)[row], 0.0)
    return Targets(
        match=match,
        labels=jnp.where(positive, jnp.asarray(truth.labels)[row], -1),
        boxes=jnp.where(positive[:, None], jnp.asarray(truth.boxes)[row], anchors),
        class_weights=jnp.where(match == NEGATIVE, negative_weight, box_weights),
        box_weights=box_weights,
    )
