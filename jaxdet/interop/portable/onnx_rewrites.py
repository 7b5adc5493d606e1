"""JAX's primitives that ONNX lacks, or has in another form, as JAX functions of simpler ones.

Each takes a primitive's operands and its parameters. `native` stands for one of ONNX's operators.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jaxtyping import Array

from jaxdet.errors import UserError

_native = core.Primitive("onnx")
_native.def_abstract_eval(lambda *_, shape, dtype, **__: jax.core.ShapedArray(shape, dtype))


def native(
    operator: str, shape: Sequence[int], dtype: Any, *inputs: Any, **attributes: Any
) -> Array:
    result = dict(shape=tuple(shape), dtype=np.dtype(dtype))
    return _native.bind(*inputs, operator=operator, attributes=(*attributes.items(),), **result)


def _select(which: Array, first: Array, *others: Array) -> Array:
    if first.dtype == bool:  # onnxruntime's `Where` takes no booleans.
        return _select(which, *(x.astype(jnp.int32) for x in (first, *others))).astype(bool)
    for place, other in enumerate(others, 1):
        is_chosen = which if which.dtype == bool else which == place
        first = native("Where", first.shape, first.dtype, is_chosen, other, first)
    return first


def _dot(a: Array, b: Array, *, dimension_numbers: Any, **_: Any) -> Array:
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


def _conv(x: Array, kernel: Array, **params: Any) -> Array:
    inputs, weights, outputs = params["dimension_numbers"]  # Each gives the axes of NCHW or OIHW.
    shape = jax.eval_shape(
        functools.partial(lax.conv_general_dilated_p.bind, **params), x, kernel
    ).shape
    x, padding = x.transpose(inputs), params["padding"]
    if max(params["lhs_dilation"]) > 1 or np.min(padding) < 0:
        spread = [
            (*pair, gap - 1) for pair, gap in zip(padding, params["lhs_dilation"], strict=True)
        ]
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


def _pool(
    x: Array,
    *,
    is_sum: bool,
    window_dimensions: Any,
    window_strides: Any,
    padding: Any,
    **params: Any,
) -> Array:
    """Over the rows and columns of NHWC."""
    if (
        x.ndim != 4
        or max(*window_dimensions[::3], *params["base_dilation"], *params["window_dilation"]) > 1
    ):
        raise UserError("The ONNX export pools only over the rows and columns of images.")
    x = jnp.pad(x, padding, constant_values=0 if is_sum else -jnp.inf) if np.any(padding) else x
    sides, strides = window_dimensions[1:3], window_strides[1:3]
    shape = len(x), x.shape[3], *(np.subtract(x.shape[1:3], sides) // strides + 1).tolist()
    operator, x = "AveragePool" if is_sum else "MaxPool", x.transpose(0, 3, 1, 2)
    y = native(operator, shape, x.dtype, x, kernel_shape=sides, strides=strides).transpose(
        0, 2, 3, 1
    )
    return y * math.prod(sides) if is_sum else y


def _pad(x: Array, fill: Array, *, padding_config: Sequence[tuple[int, int, int]]) -> Array:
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


def _gather(
    x: Array, indices: Array, *, dimension_numbers: Any, slice_sizes: Any, **params: Any
) -> Array:
    axes, places = dimension_numbers, indices.shape[:-1]
    batched = dict(zip(axes.operand_batching_dims, axes.start_indices_batching_dims, strict=True))
    windows = _Windows.of(x.shape, slice_sizes, indices, axes.start_index_map, batched)
    matrix = x.transpose(windows.order).reshape(windows.matrix)
    taken = native(
        "Gather", (*windows.rows.shape, windows.matrix[1]), x.dtype, matrix, windows.rows
    )
    if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        taken = jnp.where(windows.is_inside[..., None], taken, x.dtype.type(params["fill_value"]))
    taken = taken.reshape(*places, *(slice_sizes[axis] for axis in windows.order))
    taken = taken.transpose([*range(len(places)), *(len(places) + np.argsort(windows.order))])
    taken = taken.squeeze([len(places) + axis for axis in (*axes.collapsed_slice_dims, *batched)])
    return jnp.moveaxis(taken, range(len(places), taken.ndim), axes.offset_dims)


def _scatter(
    x: Array, indices: Array, new: Array, *, reduction: str, dimension_numbers: Any, **params: Any
) -> Array:
    axes, count = dimension_numbers, indices.ndim - 1
    batched = dict(zip(axes.operand_batching_dims, axes.scatter_indices_batching_dims, strict=True))
    new = jnp.moveaxis(new, axes.update_window_dims, range(count, new.ndim))
    new = jnp.expand_dims(new, [count + axis for axis in (*axes.inserted_window_dims, *batched)])
    windows = _Windows.of(
        x.shape, new.shape[count:], indices, axes.scatter_dims_to_operand_dims, batched
    )
    (length, width), rows, x = windows.matrix, windows.rows, x.transpose(windows.order)
    new = new.transpose([*range(count), *(count + axis for axis in windows.order)]).reshape(
        -1, width
    )
    if params["mode"] != lax.GatherScatterMode.CLIP:
        rows = jnp.where(windows.is_inside, rows, length)  # A spare row takes what is dropped.
    matrix = jnp.pad(x.reshape(length, width), [(0, 1), (0, 0)])
    inputs = matrix, rows.reshape(-1, 1), new
    matrix = native("ScatterND", matrix.shape, x.dtype, *inputs, reduction=reduction)
    return matrix[:-1].reshape(x.shape).transpose(np.argsort(windows.order))


def _dynamic_slice(x: Array, *starts: Array, slice_sizes: Any) -> Array:
    cut = tuple(axis for axis in range(x.ndim) if slice_sizes[axis] < x.shape[axis])
    axes = lax.GatherDimensionNumbers(tuple(range(x.ndim)), (), cut)
    return (
        lax.gather(x, jnp.stack([starts[i] for i in cut]), axes, slice_sizes, mode="clip")
        if cut
        else x
    )


def _dynamic_update(x: Array, new: Array, *starts: Array) -> Array:
    cut = tuple(axis for axis in range(x.ndim) if new.shape[axis] < x.shape[axis])
    axes = lax.ScatterDimensionNumbers(tuple(range(x.ndim)), (), cut)
    return (
        lax.scatter(x, jnp.stack([starts[i] for i in cut]), new, axes, mode="clip") if cut else new
    )


def _cond(which: Array, *inputs: Array, branches: Any, branches_platforms: Any = None) -> Any:
    """Of forms for several platforms, the CPU's. Otherwise all branches run, and one is chosen."""
    if branches_platforms:
        [own, *_] = (i for i, names in enumerate(branches_platforms) if not names or "cpu" in names)
        return core.jaxpr_as_fun(branches[own])(*inputs)
    results = (core.jaxpr_as_fun(branch)(*inputs) for branch in branches)
    return [lax.select_n(which, *choices) for choices in zip(*results, strict=True)]


def _scan(
    *inputs: Array, jaxpr: Any, length: int, num_consts: int, num_carry: int, **params: Any
) -> Any:
    given, rows = inputs[:num_consts], inputs[num_consts + num_carry :]

    def turn(state: Any) -> Any:
        count, carry, stacks = state
        at = length - 1 - count if params["reverse"] else count
        results = core.jaxpr_as_fun(jaxpr)(*given, *carry, *(x[at] for x in rows))
        pairs = zip(stacks, results[num_carry:], strict=True)
        return count + 1, results[:num_carry], [stack.at[at].set(x) for stack, x in pairs]

    stacks = [jnp.zeros((length, *x.shape), x.dtype) for x in jaxpr.out_avals[num_carry:]]
    start = jnp.int32(0), list(inputs[num_consts : num_consts + num_carry]), stacks
    return lax.while_loop(lambda state: state[0] < length, turn, start)[1:]


def scalar_loop(
    *, cond_jaxpr: Any, cond_nconsts: int, body_jaxpr: Any, body_nconsts: int
) -> tuple[Callable, Callable]:
    """The condition and the body of a `while`, each as a function of all of its operands.

    Under `vmap` the condition has a row for each example, and one that has ended keeps its state.
    """
    fixed = cond_nconsts + body_nconsts

    def conditions(*inputs: Array) -> Array:
        return core.jaxpr_as_fun(cond_jaxpr)(*inputs[:cond_nconsts], *inputs[fixed:])[0]

    def turn(*inputs: Array) -> list[Array]:
        new, live = core.jaxpr_as_fun(body_jaxpr)(*inputs[cond_nconsts:]), conditions(*inputs)
        if live.size == 1:
            return new
        pairs = zip(new, inputs[fixed:], strict=True)
        return [
            jnp.where(live.reshape(live.shape + (1,) * (x.ndim - live.ndim)), x, old)
            for x, old in pairs
        ]

    return lambda *inputs: conditions(*inputs).any(), turn


def _iota(*, dtype: Any, shape: Any, dimension: int, **_: Any) -> Array:
    return lax.broadcast_in_dim(np.arange(shape[dimension], dtype=dtype), shape, [dimension])


def _split(x: Array, *, sizes: Sequence[int], axis: int) -> list[Array]:
    ends = np.cumsum(sizes).tolist()
    return [
        lax.slice_in_dim(x, end - n, end, axis=axis) for n, end in zip(sizes, ends, strict=True)
    ]


def _tile(x: Array, *, reps: Sequence[int]) -> Array:
    for axis, count in enumerate(reps):
        x = jnp.concatenate([x] * count, axis)
    return x


def _reverse(x: Array, *, dimensions: Sequence[int]) -> Array:
    for axis in dimensions:
        x = native(
            "Gather", x.shape, x.dtype, x, np.arange(x.shape[axis], dtype=np.int32)[::-1], axis=axis
        )
    return x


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
    "rem": lambda a, b: native(
        "Mod", jnp.broadcast_shapes(a.shape, b.shape), a.dtype, a, b, fmod=1
    ),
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
    "select_n": _select,
    "dot_general": _dot,
    "conv_general_dilated": _conv,
    "reduce_window_max": functools.partial(_pool, is_sum=False),
    "reduce_window_sum": functools.partial(_pool, is_sum=True),
    "iota": _iota,
    "pad": _pad,
    "split": _split,
    "stack": lambda *x, axis: jnp.concatenate([jnp.expand_dims(part, axis) for part in x], axis),
    "unstack": lambda x, axis: [lax.index_in_dim(x, i, axis, False) for i in range(x.shape[axis])],
    "tile": _tile,
    "rev": _reverse,
    "gather": _gather,
    "scatter": functools.partial(_scatter, reduction="none"),
    **{
        f"scatter-{n}": functools.partial(_scatter, reduction=n)
        for n in ("add", "mul", "min", "max")
    },
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "platform_index": lambda **_: np.int32(0),
    "cond": _cond,
    "scan": _scan,
}
