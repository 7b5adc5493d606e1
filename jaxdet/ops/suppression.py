"""Non-maximum suppression, compiled by XLA, with exactly the result of the greedy algorithm.

A box falls to a kept one when their IoU is above the threshold. Of equal scores, the first wins.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxdet.ops import platforms
from jaxdet.ops.boxes import area, center_distance, clip, iou, pairwise_iou
from jaxdet.ops.ranking import argmax, is_after, top_k
from jaxdet.parts import Fraction, Natural, NonNegative, Settings
from jaxdet.structs import Instances

_TILE, _WIDE_TILE = 256, 1024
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
            beaten = (overlapping(kept, index) & (slots < count)[:, None]).any(0)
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


@jax.custom_batching.custom_vmap
def _any_image(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """Under `vmap`, one flag for the whole batch.

    A loop whose condition differs between images copies all its state on every turn.
    """
    return flag


@_any_image.def_vmap
def _(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return _any_image(flags.any()), False


class _Picking(NamedTuple):
    scores: Float[Array, "c n"]  # -inf once picked or suppressed.
    top: Float[Array, "c"]  # Each class's highest remaining score.
    # Those of the class whose turn it is. Read within that turn, they would make XLA copy `scores`.
    row: Float[Array, "n"]
    picked: Int[Array, "c"]
    total: Int[Array, ""]
    found: tuple[Array, Array, Array]  # Anchors, classes and scores.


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

    Each turn picks the best remaining score of any class and suppresses within that class. The cost
    so follows `max_detections`, not the number of classes, and no top-k has to come first. A GPU
    sorts the scores of all classes and goes on as `nms` does, unless they are very many or
    `window`, `max_per_class` or `soft_sigma` applies.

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

    def unfinished(state: _Picking) -> Array:
        return _any_image((state.total < max_detections) & (state.top.max() > -jnp.inf))

    def pick(state: _Picking) -> _Picking:
        label = state.top.argmax()
        row, rivals = state.row, boxes if boxes.ndim == 2 else boxes[:, label]
        index = argmax(row)
        real = row[index] > -jnp.inf
        if window is not None:
            real &= area(clip(rivals[index], window)) > 0
        slot = jnp.where(real, state.total, max_detections)
        index_out, label_out, score_out = (
            platforms.put(out, slot, value)
            for out, value in zip(state.found, (index, label, row[index]), strict=True)
        )
        overlap, picked = overlap_of(rivals[index], rivals), state.picked.at[label].add(1)
        if soft_sigma:
            row, gone = candidates(row * jnp.exp(-(overlap**2) / (2 * soft_sigma))), jnp.bool(False)
        else:
            gone = overlap > iou_threshold
        if max_per_class and not class_agnostic:
            gone |= picked[label] >= max_per_class
        row = jnp.where(gone | (jnp.arange(len(row)) == index), -jnp.inf, row)
        top, rest = state.top.at[label].set(row.max()), state.scores.at[label].set(row)
        return _Picking(
            rest,
            top,
            rest[top.argmax()],
            picked,
            state.total + real,
            (index_out, label_out, score_out),
        )

    def boxes_of(index: Array, labels: Array) -> Array:
        return boxes[index] if boxes.ndim == 2 else boxes[index, labels]

    def one_by_one() -> tuple[Array, ...]:
        blank, picked = jnp.zeros(max_detections, jnp.int32), jnp.zeros(len(by_class), jnp.int32)
        top, nothing = by_class.max(1), (blank, blank, blank.astype(jnp.float32))
        start = _Picking(by_class, top, by_class[top.argmax()], picked, jnp.int32(0), nothing)
        end = lax.while_loop(unfinished, pick, start)
        return *end.found, jnp.arange(max_detections) < end.total

    def overlapping(a: Array, b: Array) -> Array:
        (own, i), (other, j) = jnp.divmod(a[:, None], len(boxes)), jnp.divmod(b, len(boxes))
        return (own == other) & (overlap_of(boxes_of(i, own), boxes_of(j, other)) > iou_threshold)

    def upcoming(start: Array, last: Array, tile: int) -> Array:
        flat = by_class.ravel()
        is_left = (start == 0) | is_after(flat, flat[last], last)
        return top_k(jnp.where(is_left, flat, -jnp.inf), tile)[1]

    by_class = candidates(scores.T)
    capped = 0 < (max_per_class or 0) < max_detections and not class_agnostic
    if window is not None or soft_sigma or capped:
        index, labels, best, valid = one_by_one()
    else:
        count = (by_class > -jnp.inf).sum(1, jnp.float32).sum(dtype=int)
        kept, valid = _by_tiles(upcoming, by_class.size, count, overlapping, max_detections)
        (labels, index), best = (
            jnp.divmod(kept, len(boxes)),
            jnp.where(valid, by_class.ravel()[kept], 0),
        )
    found = boxes_of(index, labels)
    found = found if window is None else clip(found, window)
    labels = best_class[index] if class_agnostic else labels
    return Instances(jnp.where(valid[:, None], found, 0), jnp.where(valid, labels, 0), valid, best)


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
    _, voted = lax.while_loop(lambda state: _any_image(state[0] < end), next_tile, start)
    return found.replace(boxes=voted)
