"""Matchers give each anchor a row of the ground truth, `NEGATIVE` or `IGNORED`.

They compute the similarity a few rows at a time: 500 boxes against 243,000 anchors would be 460 MB
at once. Padding never matches, and no row is forced on an anchor that it does not touch.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxdet.ops.boxes import pairwise_iou
from jaxdet.ops.ranking import argmax
from jaxdet.parts import Count, Fraction, Parts

NEGATIVE, IGNORED = -1, -2
Similarity = Callable[[Array, Array], Float[Array, "g n"]]
Matcher = Callable[[Array, Array, Array], Int[Array, "n"]]

_CHUNK = 32
_UNROLLED = 8  # A CPU vectorises an argmax over no more rows.


class Best(NamedTuple):
    """The highest similarities of a matrix, and where they are. A tie goes to the lower index."""

    of_anchor: Float[Array, "n"]  # -inf where no row is valid.
    row: Int[Array, "n"]
    is_peak: Bool[Array, "n"]  # Whether some row that touches this anchor has no better one.
    of_row: Float[Array, "g"]
    anchor: Int[Array, "g"]


def best_pairs(
    truth: Float[Array, "g 4"],
    anchors: Float[Array, "n 4"],
    valid: Bool[Array, "g"],
    similarity: Similarity = pairwise_iou,
) -> Best:
    count = len(truth)
    chunk = max(1, min(_CHUNK, count))
    spare = -count % chunk if count else 1
    chunks = jnp.pad(truth, [(0, spare), (0, 0)]).reshape(-1, chunk, truth.shape[1])
    valid = jnp.pad(valid, (0, spare)).reshape(-1, chunk)

    def visit(so_far: tuple[Array, ...], rows: tuple[Array, ...]) -> tuple[tuple, tuple]:
        (best, row, is_peak), (boxes, real, first) = so_far, rows
        values = jnp.where(real[:, None], similarity(boxes, anchors), -jnp.inf)
        for start in range(0, chunk, _UNROLLED):
            few = values[start : start + _UNROLLED]
            row = jnp.where(few.max(0) > best, first + start + few.argmax(0), row)
            best = jnp.maximum(best, few.max(0))
        # Not equality: XLA may compute the two sides apart, and round them differently.
        is_peak |= ((values > 0) & (values >= (1 - 3e-7) * values.max(1, keepdims=True))).any(0)
        return (best, row, is_peak), (values.max(1), jax.vmap(argmax)(values))

    blank = jnp.zeros(len(anchors), jnp.int32)
    start = jnp.full(len(anchors), -jnp.inf), blank, blank.astype(bool)
    by_anchor, by_row = lax.scan(visit, start, (chunks, valid, chunk * jnp.arange(len(chunks))))
    return Best(*by_anchor, *(values.ravel()[:count] for values in by_row))


def argmax_match(
    truth: Float[Array, "g 4"],
    anchors: Float[Array, "n 4"],
    valid: Bool[Array, "g"],
    similarity: Similarity = pairwise_iou,
    *,
    positive: Fraction = 0.5,
    negative: Fraction = 0.5,
    ignore_between: bool = True,  # False swaps the labels of the two lower bands.
    force: bool | Literal["ties"] = True,
) -> Int[Array, "n"]:
    """Each anchor takes its best row at `positive` or above, and is negative below `negative`.

    `force` then gives each row its best anchor; of several rows that want one, the first has it.
    With `ties`, Faster R-CNN's rule, all of a row's best anchors take their own best rows.
    """
    best = best_pairs(truth, anchors, valid, similarity)
    below, between = (NEGATIVE, IGNORED) if ignore_between else (IGNORED, NEGATIVE)
    match = jnp.where(best.of_anchor < negative, below, between)
    match = jnp.where(best.of_anchor >= positive, best.row, match)
    match = jnp.where(jnp.any(valid), match, NEGATIVE)
    if not force:
        return match
    if force == "ties":
        return jnp.where(best.is_peak, best.row, match)
    nobody = len(truth)
    claims = jnp.where(best.of_row > 0, jnp.arange(nobody), nobody)
    forced = jnp.full(len(anchors), nobody).at[best.anchor].min(claims)
    return jnp.where(forced < nobody, forced, match)


def bipartite_match(
    truth: Float[Array, "g 4"],
    anchors: Float[Array, "n 4"],
    valid: Bool[Array, "g"],
    similarity: Similarity = pairwise_iou,
    *,
    positive: Fraction | None = None,
) -> Int[Array, "n"]:
    """Pair the best remaining row and anchor, again and again.

    With `positive`, anchors left over take their best row at that similarity or above, as in SSD.
    """
    match = jnp.full(len(anchors), NEGATIVE, jnp.int32)
    if len(truth) == 0:
        return match
    best = best_pairs(truth, anchors, valid, similarity)

    def serve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """The row with the highest bid gets its anchor or, if that has gone, bids again."""
        match, bids, wanted = state
        row = bids.argmax()
        free = match[wanted[row]] == NEGATIVE
        match = match.at[wanted[row]].set(jnp.where(free, row, match[wanted[row]]))
        left = jnp.where(
            match == NEGATIVE, similarity(jnp.asarray(truth)[row][None], anchors)[0], 0
        )
        return (
            match,
            bids.at[row].set(jnp.where(free, 0, left.max())),
            wanted.at[row].set(argmax(left)),
        )

    match, _, _ = lax.while_loop(
        lambda state: state[1].max() > 0, serve, (match, best.of_row, best.anchor)
    )
    if positive is None:
        return match
    return jnp.where((match == NEGATIVE) & (best.of_anchor >= positive), best.row, match)


def top_k_match(
    truth: Float[Array, "g 4"],
    anchors: Float[Array, "n 4"],
    valid: Bool[Array, "g"],
    *,
    k: Count = 8,
) -> Int[Array, "n"]:
    """Each row claims the anchors of its `k` highest DIoUs, ties included.

    So every object has about as many positives, however well the anchors suit its size. A contested
    anchor goes to the higher DIoU. DIoU tells apart the anchors that hold all of a small box, which
    plain IoU ties.
    """

    def claims(rows: Array, anchors: Array) -> Array:
        fit, bar = pairwise_iou(rows, anchors, "diou"), jnp.array(jnp.inf)
        for _ in range(k):  # `lax.top_k` would gather a sharded batch.
            bar = jnp.where(fit < bar, fit, -jnp.inf).max(1, keepdims=True)
        return jnp.where((fit >= bar) & (pairwise_iou(rows, anchors) > 0), 2 + fit, 0)

    return argmax_match(truth, anchors, valid, claims)


MATCHERS = Parts(argmax=argmax_match, bipartite=bipartite_match, top_k=top_k_match)
