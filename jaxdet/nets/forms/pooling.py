"""Max-pooling."""

import functools

import flax.linen as nn
import jax.numpy as jnp

from jaxdet.nets.forms.window import Image, Window


def plain_max(x: Image, window: Window) -> Image:
    return nn.max_pool(x, (window.size,) * 2, (window.stride,) * 2, window.pads(x))


def _larger(a: Image, b: Image) -> Image:
    return jnp.where((b > a) | jnp.isnan(b), b, a)


def sliced_max(x: Image, window: Window) -> Image:
    """Maxima of slices, across and then down. As in XLA, the first of a tie gets the gradient."""
    x = window.pad(x, -jnp.inf)
    for axis in (2, 1):
        x = functools.reduce(_larger, window.slide(x, axis))
    return x
