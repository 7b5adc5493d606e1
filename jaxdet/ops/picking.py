"""NMS that picks one detection at a time, and so can follow rules that tiles cannot."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxdet.ops import platforms
from jaxdet.ops.ranking import argmax


class Picks(NamedTuple):
    """Best first."""

    anchors: Int[Array, "k"]
    labels: Int[Array, "k"]
    scores: Float[Array, "k"]
    valid: Bool[Array, "k"]


class _State(NamedTuple):
    scores: Float[Array, "c n"]  # -inf once picked or suppressed.
    top: Float[Array, "c"]  # Each class's highest remaining score.
    # Those of the class whose turn it is. Read within that turn, they would make XLA copy `scores`.
    row: Float[Array, "n"]
    picked: Int[Array, "c"]
    total: Int[Array, ""]
    found: tuple[Array, Array, Array]  # Anchors, classes and scores.


def one_by_one(
    by_class: Float[Array, "c n"],
    after: Callable[[Array, Array, Array], Float[Array, "n"]],
    counts: Callable[[Array, Array], Array | bool],
    max_detections: int,
    max_per_class: int = 0,
) -> Picks:
    """Each turn picks the best remaining score of any class, and suppresses within that class.

    The cost so follows `max_detections`, whatever the number of classes or of candidates.

    Args:
        by_class: -inf for all but the candidates.
        after: `(scores, anchor, label)` to what that pick leaves of its class's scores.
        counts: Whether the pick of that anchor and label is a detection. It suppresses even so.
    """

    def unfinished(state: _State) -> Array:
        return platforms.any_image((state.total < max_detections) & (state.top.max() > -jnp.inf))

    def pick(state: _State) -> _State:
        label, anchor = state.top.argmax(), argmax(state.row)
        score, picked = state.row[anchor], state.picked.at[label].add(1)
        real = (score > -jnp.inf) & counts(anchor, label)
        slot = jnp.where(real, state.total, max_detections)
        anchors, labels, scores = (
            platforms.put(out, slot, value)
            for out, value in zip(state.found, (anchor, label, score), strict=True)
        )
        gone = jnp.arange(len(state.row)) == anchor
        if max_per_class:
            gone |= picked[label] >= max_per_class
        row = jnp.where(gone, -jnp.inf, after(state.row, anchor, label))
        top, rest = state.top.at[label].set(row.max()), state.scores.at[label].set(row)
        found = anchors, labels, scores
        return _State(rest, top, rest[top.argmax()], picked, state.total + real, found)

    blank, picked = jnp.zeros(max_detections, jnp.int32), jnp.zeros(len(by_class), jnp.int32)
    top, nothing = by_class.max(1), (blank, blank, blank.astype(jnp.float32))
    start = _State(by_class, top, by_class[top.argmax()], picked, jnp.int32(0), nothing)
    end = lax.while_loop(unfinished, pick, start)
    return Picks(*end.found, jnp.arange(max_detections) < end.total)
