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


def plain(x: Image, scale: Array, bias: Array, epsilon: float) -> tuple[Image, Array, Array]:
    """Batch norm by the batch's own mean and variance, which are returned too."""
    wide = x.astype(jnp.float32)
    mean = wide.mean((0, 1, 2))
    variance = jnp.maximum(jnp.square(wide).mean((0, 1, 2)) - jnp.square(mean), 0)
    y = (wide - mean) * (scale * lax.rsqrt(variance + epsilon)) + bias
    return y.astype(x.dtype), lax.stop_gradient(mean), lax.stop_gradient(variance)


two_pass = jax.custom_vjp(plain, nondiff_argnums=(3,))


def _forward(x: Image, scale: Array, bias: Array, epsilon: float) -> tuple[tuple, tuple]:
    y, mean, variance = plain(x, scale, bias, epsilon)
    return (y, mean, variance), (x, scale, mean, lax.rsqrt(variance + epsilon))


def _backward(epsilon: float, saved: tuple, cotangents: tuple) -> tuple[Image, Array, Array]:
    """Ioffe and Szegedy (2015), section 3, in two passes."""
    (x, scale, mean, inverse), dy = saved, cotangents[0].astype(jnp.float32)
    count = x.size // x.shape[-1]
    dbias, moment = channel_sums([dy, dy * (x - mean)])
    dx = (dy - dbias / count - (x - mean) * (moment * inverse**2 / count)) * (scale * inverse)
    return dx.astype(x.dtype), moment * inverse, dbias


two_pass.defvjp(_forward, _backward)
