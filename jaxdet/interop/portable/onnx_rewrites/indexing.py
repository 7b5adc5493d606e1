"""Moving values about: padding and splitting, and every kind of gather and scatter."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxdet.interop.portable.onnx_rewrites.operators import native


def pad(x: Array, fill: Array, *, padding_config: Sequence[tuple[int, int, int]]) -> Array:
    def filler(like: Array, axis: int, length: int) -> list[Array]:
        shape = (*like.shape[:axis], length, *like.shape[axis + 1 :])
        return [jnp.broadcast_to(fill, shape)] if length > 0 else []

    for axis, (before, after, gap) in enumerate(padding_config):
        if gap:
            apart = jnp.expand_dims(x, axis + 1)
            apart = jnp.concatenate([apart, *filler(apart, axis + 1, gap)], axis + 1)
            x, after = apart.reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :]), after - gap
        x = jnp.concatenate([*filler(x, axis, before), x, *filler(x, axis, after)], axis)
        if min(before, after) < 0:
            x = lax.slice_in_dim(x, max(-before, 0), x.shape[axis] + min(after, 0), axis=axis)
    return x


def split(x: Array, *, sizes: Sequence[int], axis: int) -> list[Array]:
    ends = np.cumsum(sizes).tolist()
    return [
        lax.slice_in_dim(x, end - n, end, axis=axis) for n, end in zip(sizes, ends, strict=True)
    ]


def tile(x: Array, *, reps: Sequence[int]) -> Array:
    for axis, count in enumerate(reps):
        x = jnp.concatenate([x] * count, axis)
    return x


def reverse(x: Array, *, dimensions: Sequence[int]) -> Array:
    for axis in dimensions:
        backwards = np.arange(x.shape[axis], dtype=np.int32)[::-1]
        x = native("Gather", x.shape, x.dtype, x, backwards, axis=axis)
    return x


class _Windows(NamedTuple):
    """Windows of an array as rows of a matrix, whose columns are the axes that they take whole."""

    order: list[int]  # The array's axes, with those of the rows first.
    matrix: tuple[int, int]
    rows: Array  # `[*places, *the window's lengths on those axes]`.
    is_inside: Array  # Whether a window lay within the array before it was moved there.

    @classmethod
    def of(
        cls, shape: Any, sizes: Any, indices: Array, indexed: Any, batched: dict[int, int]
    ) -> "_Windows":
        """`indices[..., k]` is a start on the axis `indexed[k]`.

        `batched` maps axes of the array to those of `indices` that they run along with.
        """
        places = indices.shape[:-1]
        own = [i for i, n in enumerate(shape) if i in indexed or i in batched or sizes[i] < n]
        rows, is_inside = jnp.zeros(places, jnp.int32), jnp.ones(places, bool)
        for axis in own:
            start: Any = 0
            if axis in batched:
                start = lax.broadcasted_iota(jnp.int32, places, batched[axis])
            elif axis in indexed:
                given = lax.index_in_dim(indices, indexed.index(axis), -1, False).astype(jnp.int32)
                start = given.clip(0, shape[axis] - sizes[axis])
                is_inside &= start == given
            rows = rows * shape[axis] + start
        offsets = np.zeros((), np.int32)
        for axis in own:
            offsets = offsets[..., None] * shape[axis] + np.arange(sizes[axis], dtype=np.int32)
        rest, lifted = [i for i in range(len(shape)) if i not in own], (*places, *[1] * len(own))
        matrix = math.prod(shape[i] for i in own), math.prod(shape[i] for i in rest)
        return cls(own + rest, matrix, rows.reshape(lifted) + offsets, is_inside.reshape(lifted))


def gather(
    x: Array, indices: Array, *, dimension_numbers: Any, slice_sizes: Any, **params: Any
) -> Array:
    axes, places = dimension_numbers, indices.shape[:-1]
    batched = dict(zip(axes.operand_batching_dims, axes.start_indices_batching_dims, strict=True))
    windows = _Windows.of(x.shape, slice_sizes, indices, axes.start_index_map, batched)
    matrix = x.transpose(windows.order).reshape(windows.matrix)
    shape = *windows.rows.shape, windows.matrix[1]
    taken = native("Gather", shape, x.dtype, matrix, windows.rows)
    if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        taken = jnp.where(windows.is_inside[..., None], taken, x.dtype.type(params["fill_value"]))
    # From rows back to windows, and then to the order of axes that was asked for.
    taken = taken.reshape(*places, *(slice_sizes[axis] for axis in windows.order))
    taken = taken.transpose([*range(len(places)), *(len(places) + np.argsort(windows.order))])
    taken = taken.squeeze([len(places) + axis for axis in (*axes.collapsed_slice_dims, *batched)])
    return jnp.moveaxis(taken, range(len(places), taken.ndim), axes.offset_dims)


def scatter(
    x: Array, indices: Array, new: Array, *, reduction: str, dimension_numbers: Any, **params: Any
) -> Array:
    axes, count = dimension_numbers, indices.ndim - 1
    batched = dict(zip(axes.operand_batching_dims, axes.scatter_indices_batching_dims, strict=True))
    new = jnp.moveaxis(new, axes.update_window_dims, range(count, new.ndim))
    new = jnp.expand_dims(new, [count + axis for axis in (*axes.inserted_window_dims, *batched)])
    indexed = axes.scatter_dims_to_operand_dims
    windows = _Windows.of(x.shape, new.shape[count:], indices, indexed, batched)
    (length, width), rows, x = windows.matrix, windows.rows, x.transpose(windows.order)
    new = new.transpose([*range(count), *(count + axis for axis in windows.order)])
    new = new.reshape(-1, width)
    if params["mode"] != lax.GatherScatterMode.CLIP:
        rows = jnp.where(windows.is_inside, rows, length)  # A spare row takes what is dropped.
    matrix = jnp.pad(x.reshape(length, width), [(0, 1), (0, 0)])
    inputs = matrix, rows.reshape(-1, 1), new
    matrix = native("ScatterND", matrix.shape, x.dtype, *inputs, reduction=reduction)
    return matrix[:-1].reshape(x.shape).transpose(np.argsort(windows.order))


def dynamic_slice(x: Array, *starts: Array, slice_sizes: Any) -> Array:
    cut = tuple(axis for axis in range(x.ndim) if slice_sizes[axis] < x.shape[axis])
    if not cut:
        return x
    axes = lax.GatherDimensionNumbers(tuple(range(x.ndim)), (), cut)
    return lax.gather(x, jnp.stack([starts[i] for i in cut]), axes, slice_sizes, mode="clip")


def dynamic_update(x: Array, new: Array, *starts: Array) -> Array:
    cut = tuple(axis for axis in range(x.ndim) if new.shape[axis] < x.shape[axis])
    if not cut:
        return new
    axes = lax.ScatterDimensionNumbers(tuple(range(x.ndim)), (), cut)
    return lax.scatter(x, jnp.stack([starts[i] for i in cut]), new, axes, mode="clip")
