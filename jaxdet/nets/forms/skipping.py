"""Running a head on each image's regions, without the padding after them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxdet.ops import platforms

_CHUNK = 16  # Regions of each image.


def where_needed(
    function: Callable[..., Array], needed: Bool[Array, "b r"], *arrays: Array
) -> Array:
    """A function that treats each region apart, of arrays `[b, r, ...]`. Unneeded rows may be 0.

    A CPU takes a few regions at a time, and passes over those that no image needs. Its gradient
    runs the function again, or the skipped ones would still fill memory.
    """
    images, count = needed.shape
    if count < 4 * _CHUNK:
        return function(*arrays)

    def in_chunks(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -count % _CHUNK), *[(0, 0)] * (x.ndim - 2)])
        return x.reshape(images, -1, _CHUNK, *x.shape[2:]).swapaxes(0, 1)

    @jax.checkpoint
    def run(chunk: tuple[Array, list[Array]]) -> Array:
        is_needed, parts = platforms.any_image(chunk[0]), chunk[1]
        like = jax.eval_shape(function, *parts)
        return lax.cond(is_needed, function, lambda *_: jnp.zeros_like(like), *parts)

    def skipping() -> Array:
        y = lax.map(run, (in_chunks(needed).sum((1, 2)) > 0, [*map(in_chunks, arrays)]))
        return y.swapaxes(0, 1).reshape(images, -1, *y.shape[3:])[:, :count]

    return platforms.choose(skipping, lambda: function(*arrays))
