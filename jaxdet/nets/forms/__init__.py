"""Convolution, pooling and batch norm as functions: plain, and in forms that are fast on a CPU.

XLA's own depthwise convolution, kernel gradient and pooling gradient are many times slower on a CPU
than the same sums written as slices and matrix products. Those forms live here and nowhere else.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax import lax
from jaxtyping import Array

from jaxdet.nets.forms import convolution, normalization

_FOR_NVIDIA_TOO = (convolution.depthwise, normalization.two_pass)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))  # Layers of one shape are traced once.
def by_platform(form: Callable, plain: Callable, setting: Hashable, *arrays: Array) -> Any:
    """`form(*arrays, setting)` where that is the faster, and else `plain` of the same."""
    platforms = ["cpu", "cuda"] if form in _FOR_NVIDIA_TOO else ["cpu"]
    tuned = dict.fromkeys(platforms, lambda *a: form(*a, setting))
    return lax.platform_dependent(*arrays, **tuned, default=lambda *a: plain(*a, setting))
