"""Darknet's learning-rate policies. Their numbers are absolute, and count iterations from 1."""

import jax
import jax.numpy as jnp
import optax
from jax import lax
from ml_collections import ConfigDict

from jaxdet.errors import UserError


def _restarts(policy: ConfigDict, t: jax.Array, end: int) -> jax.Array:
    """A cosine with warm restarts (Loshchilov and Hutter, 2017)."""
    start, length = lax.while_loop(
        lambda cycle: cycle[0] + cycle[1] < t,
        lambda cycle: (cycle[0] + cycle[1], cycle[1] * policy.sgdr_mult),
        (0.0, float(policy.sgdr_cycle or end)),
    )
    return policy.floor + (1 - policy.floor) * (1 + jnp.cos(jnp.pi * (t - start) / length)) / 2


def schedule(config: ConfigDict) -> optax.Schedule:
    """The rate of each update, counted from 0, as a share of `learning_rate`."""
    policy, train = config.optimizer.policy, config.train
    first = train.seen * train.gpus // train.batch_size
    if len(policy.steps) != len(policy.scales):
        raise UserError("optimizer.policy: give one of `scales` for each of `steps`.")
    end = first + train.gpus * train.steps

    def rate(count: jax.Array) -> jax.Array:
        t = float(first) + train.gpus * (jnp.asarray(count, jnp.float32) + 1)
        key = jax.random.fold_in(jax.random.key(config.seed), count)
        reached = (t >= jnp.array(policy.steps)).cumprod()
        after = {
            "constant": lambda: 1.0,
            "steps": lambda: (jnp.array(policy.scales) ** reached).prod(),
            "step": lambda: policy.scale ** (t // policy.step),
            "exp": lambda: policy.gamma**t,
            "poly": lambda: jnp.maximum(1 - t / end, 0) ** policy.power,
            "sigmoid": lambda: jax.nn.sigmoid(policy.gamma * (policy.step - t)),
            "random": lambda: jax.random.uniform(key) ** policy.power,
            "sgdr": lambda: _restarts(policy, t, end),
        }[policy.kind]()
        return jnp.where(t < policy.burn_in, (t / max(policy.burn_in, 1)) ** policy.power, after)

    return rate
