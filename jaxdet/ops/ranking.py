"""The highest values of a row, without sorting it. Of equal values, the first ranks higher."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxdet.ops import platforms

_MIN_BLOCK = 16  # With shorter blocks, the second ranking costs more than the first one saves.


def _top_k(values: Array, k: int) -> tuple[Array, Array]:
    # Without barriers, XLA merges a later slice into this one, and then sorts the whole row.
    # One barrier for both arrays aborts its compiler on several devices.
    best, places = map(lax.optimization_barrier, lax.top_k(values, k))
    return best, places


def top_k(values: Float[Array, "n"], k: int) -> tuple[Float[Array, "k"], Int[Array, "k"]]:
    """`lax.top_k`, which a long row reaches in two steps.

    The `k` highest values lie in the `k` blocks of highest maximum, and a maximum is cheap.
    """
    block = _block(len(values), k)
    if block < _MIN_BLOCK:
        return _top_k(values, k)
    blocks = _in_blocks(values, block)
    chosen = jnp.sort(_top_k(blocks.max(1), k)[1])
    best, places = _top_k(blocks[chosen].ravel(), k)
    return best, block * chosen[places // block] + places % block


def argmax(values: Float[Array, "n"]) -> Int[Array, ""]:
    """By blocks too. A CPU vectorises a maximum along a row, but not the search for its place."""
    block = _block(len(values), 1)
    if block < _MIN_BLOCK:
        return values.argmax()
    blocks = _in_blocks(values, block)
    chosen = blocks.max(1).argmax()
    return block * chosen + blocks[chosen].argmax()


def _block(count: int, k: int) -> int:
    """A length that evens the two steps' work. One that divides the row spares a padded copy."""
    even = math.isqrt(count // k) if k else 0
    return next((n for n in range(even, 3 * even) if even >= _MIN_BLOCK and count % n == 0), even)


def _in_blocks(values: Array, block: int) -> Array:
    return jnp.pad(values, (0, -len(values) % block), constant_values=-jnp.inf).reshape(-1, block)


def is_after(values: Float[Array, "... n"], value: Array, place: Array) -> Bool[Array, "... n"]:
    """Whether each ranks lower than that value at that place."""
    return (values < value) | (values == value) & (jnp.arange(values.shape[-1]) > place)


def keep_top_k(
    scores: Float[Array, "... n"], k: int, floor: float = -math.inf
) -> Float[Array, "... n"]:
    """All but the `k` highest of each row become 0, as do those that are not above `floor`."""
    if not (k and scores.size):
        return jnp.zeros_like(scores)
    rows = jnp.where(scores > floor, scores, -jnp.inf).reshape(-1, scores.shape[-1])
    k = min(k, rows.shape[1])

    def last_kept(row: Array) -> tuple[Array, Array]:
        values, places = top_k(row, k)
        return values[-1], places[-1]

    def next_row(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        is_crowded, values, places = state
        row = is_crowded.argmax()
        value, place = last_kept(rows[row])
        return is_crowded.at[row].set(False), values.at[row].set(value), places.at[row].set(place)

    def crowded_rows() -> tuple[Array, Array]:
        """Few classes have `k` candidates, so a CPU ranks just those."""
        is_crowded = (rows > -jnp.inf).sum(1, jnp.float32) > k
        start = is_crowded, jnp.full(len(rows), -jnp.inf, rows.dtype), jnp.zeros(len(rows), int)
        return lax.while_loop(lambda state: state[0].any(), next_row, start)[1:]

    values, places = platforms.choose(crowded_rows, lambda: jax.vmap(last_kept)(rows))
    is_dropped = is_after(rows, values[:, None], places[:, None]) | (rows == -jnp.inf)
    return jnp.where(is_dropped.reshape(scores.shape), 0, scores)


def ahead_of(values: Float[Array, "n"], among: Bool[Array, "n"], rank: Array) -> Bool[Array, "n"]:
    """Which values rank higher than number `rank` of those `among` them, counted from 0.

    All do, if there are no more than `rank` of those.
    """
    bits = lax.bitcast_convert_type(
        jnp.where(values == 0, 0, values).astype(jnp.float32), jnp.uint32
    )
    keys = jnp.where(bits >> 31, ~bits, bits | jnp.uint32(2**31))  # In the order of the values.
    rivals = jnp.where(among, keys, 0)

    def by_halving() -> Array:
        """Bit by bit, the highest key that more than `rank` reach. A CPU sorts slowly."""

        def refine(bit: Array, known: Array) -> Array:
            guess = known | jnp.uint32(2**31) >> bit.astype(jnp.uint32)
            return jnp.where((rivals >= guess).sum(dtype=jnp.float32) > rank, guess, known)

        return lax.fori_loop(0, 32, refine, jnp.uint32(0))

    def by_sorting() -> Array:
        return jnp.append(jnp.sort(rivals)[::-1], jnp.uint32(0))[jnp.minimum(rank, len(keys))]

    bar = platforms.choose(by_halving, by_sorting)
    tied = keys == bar
    return (keys > bar) | tied & (jnp.cumsum(tied & among) <= rank - (rivals > bar).sum())
