"""Choices and loops."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jaxtyping import Array

from jaxdet.interop.portable.onnx_rewrites.operators import native


def select(which: Array, first: Array, *others: Array) -> Array:
    if first.dtype == bool:  # onnxruntime's `Where` takes no booleans.
        return select(which, *(x.astype(jnp.int32) for x in (first, *others))).astype(bool)
    for place, other in enumerate(others, 1):
        is_chosen = which if which.dtype == bool else which == place
        first = native("Where", first.shape, first.dtype, is_chosen, other, first)
    return first


def cond(which: Array, *inputs: Array, branches: Any, branches_platforms: Any = None) -> Any:
    """Of forms for several platforms, the CPU's. Otherwise all branches run, and one is chosen."""
    if branches_platforms:
        [own, *_] = (i for i, names in enumerate(branches_platforms) if not names or "cpu" in names)
        return core.jaxpr_as_fun(branches[own])(*inputs)
    results = (core.jaxpr_as_fun(branch)(*inputs) for branch in branches)
    return [lax.select_n(which, *choices) for choices in zip(*results, strict=True)]


def scan(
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
