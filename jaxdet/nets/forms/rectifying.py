"""ReLU, whose gradient needs nothing but what the next layer keeps anyway."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxdet import devices


@jax.custom_jvp
def relu(x: Array) -> Array:
    return jnp.maximum(x, 0)


@relu.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Without the barrier, a CPU keeps the input too, and works the result out again from that."""
    y = relu(*primals)
    y = lax.optimization_barrier(y) if devices.is_host() else y
    return y, jnp.where(y > 0, tangents[0], 0)
