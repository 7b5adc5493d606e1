"""Batch norm by the batch's own statistics."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxdet.nets.forms.window import Image


def channel_sums(terms: list[Image]) -> list[Float[Array, "c"]]:
    """The sum of each term over all but its channels, in one pass over what they are made from.

    XLA stores each product before it sums it, unless one reduction takes several at once; and it
    vectorises such a reduction only over an axis that is short enough to unroll. Ten rows are too
    many once batch norm's gradient is fused in.
    """
    b, h, w, c = terms[0].shape
    rows = max(divisor for divisor in range(1, 6) if h % divisor == 0)
    folded = [term.reshape(b, -1, rows, w, c) for term in terms]
    partial = lax.reduce(folded, [0.0] * len(terms), lambda s, t: list(map(jnp.add, s, t)), [2])
    return [part.sum((0, 1, 2)) for part in partial]


def _normalized(x: Image, scale: Array, bias: Array, epsilon: float) -> tuple[tuple, tuple]:
    """The results, and what their gradient needs. A second derivative passes through the latter."""
    wide = x.astype(jnp.float32)
    mean = wide.mean((0, 1, 2))
    variance = jnp.maximum(jnp.square(wide).mean((0, 1, 2)) - jnp.square(mean), 0)
    inverse = lax.rsqrt(variance + epsilon)
    y = (wide - mean) * (scale * inverse) + bias
    return (y.astype(x.dtype), *lax.stop_gradient((mean, variance))), (x, scale, mean, inverse)


def plain(x: Image, scale: Array, bias: Array, epsilon: float) -> tuple[Image, Array, Array]:
    """Batch norm by the batch's own mean and variance, which are returned too."""
    return _normalized(x, scale, bias, epsilon)[0]


def _backward(epsilon: float, saved: tuple, cotangents: tuple) -> tuple[Image, Array, Array]:
    """Ioffe and Szegedy (2015), section 3, in two passes."""
    (x, scale, mean, inverse), dy = saved, cotangents[0].astype(jnp.float32)
    count = x.size // x.shape[-1]
    dbias, moment = channel_sums([dy, dy * (x - mean)])
    dx = (dy - dbias / count - (x - mean) * (moment * inverse**2 / count)) * (scale * inverse)
    return dx.astype(x.dtype), moment * inverse, dbias


two_pass = jax.custom_vjp(plain, nondiff_argnums=(3,))
two_pass.defvjp(_normalized, _backward)
