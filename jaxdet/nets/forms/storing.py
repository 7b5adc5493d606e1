"""Which activations a CPU keeps in memory, where XLA would choose badly."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxdet import devices


def stored(x: Array) -> Array:
    """Its readers get it from memory, and do not each work it out again."""
    return lax.optimization_barrier(x) if devices.is_host() else x


@jax.custom_jvp
def relu(x: Array) -> Array:
    """Its gradient reads its result, which the next layer keeps anyway, and not its input."""
    return jnp.maximum(x, 0)


@relu.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y = stored(relu(*primals))
    return y, jnp.where(y > 0, tangents[0], 0)
