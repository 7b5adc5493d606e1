"""Products, convolutions and pooling."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxdet.errors import UserError
from jaxdet.interop.portable.onnx_rewrites.operators import native


def dot(a: Array, b: Array, *, dimension_numbers: Any, **_: Any) -> Array:
    (summed_a, summed_b), (batch_a, batch_b) = dimension_numbers
    free_a, free_b = (
        [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
        for x, summed, batch in ((a, summed_a, batch_a), (b, summed_b, batch_b))
    )

    def grouped(x: Array, *groups: Sequence[int]) -> Array:
        lengths = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return x.transpose([axis for group in groups for axis in group]).reshape(lengths)

    left, right = grouped(a, batch_a, free_a, summed_a), grouped(b, batch_b, summed_b, free_b)
    product = native("MatMul", (*left.shape[:2], right.shape[2]), a.dtype, left, right)
    return product.reshape([a.shape[i] for i in (*batch_a, *free_a)] + [b.shape[i] for i in free_b])


def conv(x: Array, kernel: Array, **params: Any) -> Array:
    inputs, weights, outputs = params["dimension_numbers"]  # Each gives the axes of NCHW or OIHW.
    original = functools.partial(lax.conv_general_dilated_p.bind, **params)
    shape = jax.eval_shape(original, x, kernel).shape
    x, padding, dilations = x.transpose(inputs), params["padding"], params["lhs_dilation"]
    if max(dilations) > 1 or np.min(padding) < 0:  # ONNX's can neither spread nor crop its input.
        spread = [(*pair, gap - 1) for pair, gap in zip(padding, dilations, strict=True)]
        x, padding = lax.pad(x, 0.0, [(0, 0, 0), (0, 0, 0), *spread]), np.zeros_like(padding)
    y = native(
        "Conv",
        [shape[axis] for axis in outputs],
        x.dtype,
        x,
        kernel.transpose(weights),
        strides=params["window_strides"],
        dilations=params["rhs_dilation"],
        pads=(*np.transpose(padding).ravel().tolist(),),
        group=params["feature_group_count"],
    )
    return y.transpose(np.argsort(outputs))


def pool(
    x: Array,
    *,
    is_sum: bool,
    window_dimensions: Any,
    window_strides: Any,
    padding: Any,
    **params: Any,
) -> Array:
    """Over the rows and columns of NHWC."""
    dilations = *params["base_dilation"], *params["window_dilation"]
    if x.ndim != 4 or max(window_dimensions[0], window_dimensions[3], *dilations) > 1:
        raise UserError("The ONNX export pools only over the rows and columns of images.")
    x = jnp.pad(x, padding, constant_values=0 if is_sum else -jnp.inf) if np.any(padding) else x
    sides, strides = window_dimensions[1:3], window_strides[1:3]
    shape = len(x), x.shape[3], *(np.subtract(x.shape[1:3], sides) // strides + 1).tolist()
    operator, x = "AveragePool" if is_sum else "MaxPool", x.transpose(0, 3, 1, 2)
    y = native(operator, shape, x.dtype, x, kernel_shape=sides, strides=strides)
    y = y.transpose(0, 2, 3, 1)
    return y * math.prod(sides) if is_sum else y
