"""Where an operation has one form for a CPU and another for a GPU. Both give the same result."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Int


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
