"""JAX's primitives that ONNX lacks, or has in another form, as JAX functions of simpler ones.

Each takes a primitive's operands and its parameters. Those of arithmetic are here.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxdet.interop.portable.onnx_rewrites import control, indexing, layers
from jaxdet.interop.portable.onnx_rewrites.operators import native


def _remainder(a: Array, b: Array) -> Array:
    return native("Mod", jnp.broadcast_shapes(a.shape, b.shape), a.dtype, a, b, fmod=1)


def _iota(*, dtype: Any, shape: Any, dimension: int, **_: Any) -> Array:
    return lax.broadcast_in_dim(np.arange(shape[dimension], dtype=dtype), shape, [dimension])


def _round(x: Array, *, rounding_method: Any) -> Array:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return native("Round", x.shape, x.dtype, x)
    return jnp.sign(x) * jnp.floor(abs(x) + 0.5)


def _integer_pow(x: Array, *, y: int) -> Array:
    power = functools.reduce(jnp.multiply, [x] * abs(y), jnp.ones((), x.dtype))
    return jnp.broadcast_to(1 / power if y < 0 else power, x.shape)


REWRITES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("stop_gradient", "copy", "optimization_barrier", "name"), lambda *x, **_: x),
    "ne": lambda a, b: ~(a == b),
    "rem": _remainder,
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "square": lambda x: x * x,
    "rsqrt": lambda x, **_: 1 / jnp.sqrt(x),
    "log1p": lambda x, **_: jnp.log(1 + x),
    "expm1": lambda x, **_: jnp.exp(x) - 1,
    "erfc": lambda x: 1 - lax.erf(x),
    "is_finite": lambda x: abs(x) < jnp.inf,
    "round": _round,
    "integer_pow": _integer_pow,
    "reduce_or": lambda x, axes, **_: x.astype(jnp.int32).max(axes) > 0,
    "reduce_and": lambda x, axes, **_: x.astype(jnp.int32).min(axes) > 0,
    "select_n": control.select,
    "dot_general": layers.dot,
    "conv_general_dilated": layers.conv,
    "reduce_window_max": functools.partial(layers.pool, is_sum=False),
    "reduce_window_sum": functools.partial(layers.pool, is_sum=True),
    "iota": _iota,
    "pad": indexing.pad,
    "split": indexing.split,
    "stack": lambda *x, axis: jnp.concatenate([jnp.expand_dims(part, axis) for part in x], axis),
    "unstack": lambda x, axis: [lax.index_in_dim(x, i, axis, False) for i in range(x.shape[axis])],
    "tile": indexing.tile,
    "rev": indexing.reverse,
    "gather": indexing.gather,
    "scatter": functools.partial(indexing.scatter, reduction="none"),
    "scatter-add": functools.partial(indexing.scatter, reduction="add"),
    "scatter-mul": functools.partial(indexing.scatter, reduction="mul"),
    "scatter-min": functools.partial(indexing.scatter, reduction="min"),
    "scatter-max": functools.partial(indexing.scatter, reduction="max"),
    "dynamic_slice": indexing.dynamic_slice,
    "dynamic_update_slice": indexing.dynamic_update,
    "platform_index": lambda **_: np.int32(0),
    "cond": control.cond,
    "scan": control.scan,
}
