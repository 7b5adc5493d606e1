"""Working around the compiler: a form for each platform, with one result; loops under `vmap`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int


def choose(cpu: Callable[[], Any], other: Callable[[], Any]) -> Any:
    return lax.platform_dependent(cpu=cpu, default=other)


def put(x: Array, rows: Int[Array, "..."], values: ArrayLike) -> Array:
    """`x` with those rows set. A row past its end takes nothing.

    A GPU gets a spare row for them. In XLA's deterministic mode and under `vmap`, an index past the
    end of one image's array spoils the start of the next image's.
    """
    return choose(
        lambda: x.at[rows].set(values, mode="drop"),
        lambda: jnp.concatenate([x, x[:1]]).at[jnp.minimum(rows, len(x))].set(values)[:-1],
    )


@jax.custom_batching.custom_vmap
def any_image(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """Under `vmap`, one flag for the whole batch.

    A loop whose condition differs between images copies all its state on every turn.
    """
    return flag


@any_image.def_vmap
def _(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return any_image(flags.any()), False
