"""Non-maximum suppression, compiled by XLA, with exactly the result of the greedy algorithm.

A box falls to a kept one when their IoU is above the threshold. Of equal scores, the first wins.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxdet.ops import picking, platforms
from jaxdet.ops.boxes import area, center_distance, clip, iou, pairwise_iou
from jaxdet.ops.picking import Picks
from jaxdet.ops.ranking import is_after, top_k
from jaxdet.parts import Fraction, Natural, NonNegative, Settings
from jaxdet.structs import Instances

_TILE, _WIDE_TILE = 256, 1024
_MOST_RANKED = 8192  # Each tile takes a pass over all the scores, so their number is bounded.
Overlapping = Callable[[Int[Array, "a"], Int[Array, "b"]], Bool[Array, "a b"]]


class NMSSettings(Settings):
    """A config's `model.nms`, for `multiclass_nms`."""

    iou_threshold: Fraction = 0.5
    score_threshold: Fraction = 0.01
    max_detections: Natural = 0  # 0: 100, or more where the data has more objects in an image.
    max_per_class: Natural = 0  # 0: no limit but `max_detections`.
    class_agnostic: bool = False
    soft_sigma: NonNegative = 0.0  # Above 0: soft NMS.


@functools.partial(jax.jit, static_argnames="max_output")
def nms(
    boxes: Float[Array, "n 4"],
    scores: Float[Array, "n"],
    iou_threshold: float = 0.5,
    max_output: int = 100,
    valid: Bool[Array, "n"] | None = None,
) -> tuple[Int[Array, "max_output"], Bool[Array, "max_output"]]:
    """The indices of the boxes that stay, best first, and which of those entries are real.

    Works through the sorted boxes a tile at a time, so it takes few sequential steps however many
    boxes stay.
    """
    if boxes.shape != (*scores.shape, 4):
        raise ValueError(f"nms takes boxes [n, 4] and scores [n]: {boxes.shape}, {scores.shape}.")
    if len(boxes) == 0:
        return jnp.zeros(max_output, jnp.int32), jnp.zeros(max_output, bool)
    boxes = boxes.astype(jnp.float32)  # Half-precision areas overflow.
    eligible = ~jnp.isnan(scores) if valid is None else valid & ~jnp.isnan(scores)

    def overlapping(a: Array, b: Array) -> Array:
        return pairwise_iou(boxes[a], boxes[b]) > iou_threshold

    order = jnp.lexsort((-scores, ~eligible))

    def upcoming(start: Array, _: Array, tile: int) -> Array:
        return lax.dynamic_slice_in_dim(jnp.pad(order, (0, -len(order) % tile)), start, tile)

    return _by_tiles(upcoming, len(order), eligible.sum(), overlapping, max_output)


def _by_tiles(
    upcoming: Callable[[Array, Array, int], Int[Array, "tile"]],
    size: int,
    candidates: Int[Array, ""],
    overlapping: Overlapping,
    max_output: int,
) -> tuple[Int[Array, "max_output"], Bool[Array, "max_output"]]:
    """Greedy NMS of the best `candidates` of `size` indices.

    `upcoming(start, last, tile)` gives those of the ranks from `start` on, which follow `last`.
    """
    slots = jnp.arange(max_output)

    def settle(tile: int, overlapping: Overlapping) -> tuple[Array, Array]:
        def next_tile(state: tuple) -> tuple:
            start, last, kept, count = state
            index = upcoming(start, last, tile)
            beaten = lax.cond(
                platforms.any_image(count > 0),  # Often the first tile is the only one.
                lambda: (overlapping(kept, index) & (slots < count)[:, None]).any(0),
                lambda: jnp.zeros(tile, bool),
            )
            entrants = (start + jnp.arange(tile) < candidates) & ~beaten
            beats = jnp.triu(overlapping(index, index), 1)
            # A box stays if no earlier one that stays beats it. Pass k settles at least the first
            # k boxes, and the greedy result is the only fixed point.
            stay, _ = lax.while_loop(
                lambda pair: (pair[0] != pair[1]).any(),
                lambda pair: (entrants & ~(beats & pair[0][:, None]).any(0), pair[0]),
                (entrants, jnp.zeros_like(entrants)),
            )
            place = jnp.where(stay, count + jnp.cumsum(stay) - 1, max_output)
            return start + tile, index[-1], platforms.put(kept, place, index), count + stay.sum()

        *_, kept, count = lax.while_loop(
            lambda state: (state[0] < candidates) & (state[-1] < max_output),
            next_tile,
            (jnp.int32(0), jnp.int32(0), jnp.zeros(max_output, jnp.int32), jnp.int32(0)),
        )
        return kept, slots < count

    def stored(a: Array, b: Array) -> Array:
        # Fused with the reduction that follows, this can take a GPU minutes to compile.
        return lax.optimization_barrier(overlapping(a, b))

    # A GPU waits for the host on each turn of a loop, so it takes fewer turns of more work.
    return platforms.choose(
        lambda: settle(min(_TILE, size), overlapping), lambda: settle(min(_WIDE_TILE, size), stored)
    )


def _ranked_by_tiles(
    by_class: Float[Array, "c n"],
    overlapping: Overlapping,
    one_by_one: Callable[[Array], Picks],
    max_detections: int,
) -> Picks:
    """Each tile is the next best of all the classes' scores, so they are never sorted."""
    flat, count = by_class.ravel(), (by_class > -jnp.inf).sum(1, jnp.float32).sum(dtype=int)

    def upcoming(start: Array, last: Array, tile: int) -> Array:
        is_left = (start == 0) | is_after(flat, flat[last], last)
        return top_k(jnp.where(is_left, flat, -jnp.inf), tile)[1]

    most = max(_MOST_RANKED, 8 * max_detections)
    kept, valid = _by_tiles(upcoming, len(flat), count.clip(max=most), overlapping, max_detections)
    labels, anchors = jnp.divmod(kept, by_class.shape[1])
    picks = Picks(anchors, labels, jnp.where(valid, flat[kept], 0), valid)
    if len(flat) <= most:
        return picks
    is_unfinished = platforms.any_image((count > most) & ~valid.all())
    # An ONNX model runs both branches. With no candidates, this one ends at once.
    return lax.cond(
        is_unfinished,
        lambda: one_by_one(jnp.where(is_unfinished, by_class, -jnp.inf)),
        lambda: picks,
    )


def multiclass_nms(
    boxes: Float[Array, "n 4"] | Float[Array, "n c 4"],
    scores: Float[Array, "n c"],
    window: Float[Array, "4"] | None = None,
    *,
    iou_threshold: float = 0.5,
    score_threshold: float = 0.0,
    max_detections: int = 100,
    max_per_class: int | None = None,
    class_agnostic: bool = False,
    soft_sigma: float = 0.0,
    distance_power: float = 0.0,
) -> Instances:
    """The best detections after NMS within each class, best first.

    The best candidates are settled a tile at a time, as in `nms`. Under `window`, `max_per_class`
    or `soft_sigma`, or where thousands of candidates leave too few, they are picked one by one.

    Args:
        window: Results are clipped to it after suppression, and dropped if that empties them.
        score_threshold: A candidate needs more than this.
        class_agnostic: Each box enters with its best class alone, and suppresses all classes.
            `max_per_class` then has no effect.
        soft_sigma: Above 0, soft NMS (Bodla et al., 2017): in place of `iou_threshold`, each pick
            multiplies the other scores by `exp(-IoU**2 / (2 * soft_sigma))`.
        distance_power: Above 0, DIoU-NMS (Zheng et al., 2020): the IoU counts less their
            `center_distance` to this power.
    """
    boxes, scores = jnp.asarray(boxes, jnp.float32), jnp.asarray(scores, jnp.float32)
    if len(boxes) == 0:  # An empty array cannot be indexed.
        boxes = jnp.zeros((1, *boxes.shape[1:]))
        scores = jnp.full((1, scores.shape[1]), -jnp.inf)
    if class_agnostic:
        best_class, scores = scores.argmax(1), scores.max(1, keepdims=True)
        boxes = boxes if boxes.ndim == 2 else boxes[jnp.arange(len(boxes)), best_class]

    def candidates(scores: Array) -> Array:
        return jnp.where(scores > score_threshold, scores, -jnp.inf)

    def overlap_of(a: Array, b: Array) -> Array:
        if not distance_power:
            return iou(a, b)
        apart = jnp.log(center_distance(a, b))  # A CPU's `pow` is not vectorised.
        return jnp.maximum(iou(a, b) - jnp.exp(distance_power * apart), 0)

    def boxes_of(anchors: Any, labels: Array) -> Array:
        return boxes[anchors] if boxes.ndim == 2 else boxes[anchors, labels]

    def overlapping(a: Array, b: Array) -> Array:
        (own, i), (other, j) = jnp.divmod(a[:, None], len(boxes)), jnp.divmod(b, len(boxes))
        return (own == other) & (overlap_of(boxes_of(i, own), boxes_of(j, other)) > iou_threshold)

    def after(row: Array, anchor: Array, label: Array) -> Array:
        overlap = overlap_of(boxes_of(anchor, label), boxes_of(slice(None), label))
        if soft_sigma:
            return candidates(row * jnp.exp(-(overlap**2) / (2 * soft_sigma)))
        return jnp.where(overlap > iou_threshold, -jnp.inf, row)

    def counts(anchor: Array, label: Array) -> Array | bool:
        return window is None or area(clip(boxes_of(anchor, label), window)) > 0

    cap = 0 if class_agnostic else max_per_class or 0

    def one_by_one(by_class: Array) -> Picks:
        return picking.one_by_one(by_class, after, counts, max_detections, cap)

    if window is not None or soft_sigma or 0 < cap < max_detections:
        picks = one_by_one(candidates(scores.T))
    else:
        picks = _ranked_by_tiles(candidates(scores.T), overlapping, one_by_one, max_detections)
    found, valid = boxes_of(picks.anchors, picks.labels), picks.valid
    found = found if window is None else clip(found, window)
    labels = jnp.where(valid, best_class[picks.anchors] if class_agnostic else picks.labels, 0)
    return Instances(jnp.where(valid[:, None], found, 0), labels, valid, picks.scores)
