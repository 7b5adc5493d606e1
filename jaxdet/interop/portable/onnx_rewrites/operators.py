"""A JAX primitive that stands for one of ONNX's operators, for rewrites to end in."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jaxtyping import Array

_native = core.Primitive("onnx")
_native.def_abstract_eval(lambda *_, shape, dtype, **__: jax.core.ShapedArray(shape, dtype))


def native(
    operator: str, shape: Sequence[int], dtype: Any, *inputs: Any, **attributes: Any
) -> Array:
    """It is only ever traced, so the caller states the shape and the type of its result."""
    result = dict(shape=tuple(shape), dtype=np.dtype(dtype))
    return _native.bind(*inputs, operator=operator, attributes=(*attributes.items(),), **result)
