"""The TF Object Detection API's learning rates. Their steps are absolute, and count from 0."""

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from jaxdet.errors import UserError


def schedule(curve: ConfigDict, steps: int) -> optax.Schedule:
    """The rate of each update, as a share of `learning_rate`."""
    warmup, peak_end = curve.warmup_steps, curve.warmup_steps + curve.hold_steps
    total, boundaries = curve.total_steps or steps, list(curve.boundaries)
    if len(boundaries) != len(curve.factors) or boundaries != sorted(boundaries):
        raise UserError("optimizer.curve: give rising `boundaries`, and one of `factors` for each.")

    def after_warmup(t: jax.Array) -> jax.Array:
        if curve.kind == "exponential":
            elapsed, period = t - warmup, curve.decay_steps
            periods = elapsed // period if curve.staircase else elapsed / period
            return curve.decay_factor ** periods.astype(jnp.float32)
        if curve.kind == "cosine":
            done = ((t - peak_end) / max(total - peak_end, 1)).clip(0, 1)
            return (1 + jnp.cos(jnp.pi * done)) / 2
        if curve.kind == "manual":
            return jnp.array([1.0, *curve.factors])[(t >= jnp.array(boundaries)).sum()]
        return jnp.ones(())

    def rate(count: jax.Array) -> jax.Array:
        t, early = jnp.asarray(count), curve.warmup_factor
        if curve.kind != "exponential":
            early += (after_warmup(jnp.array(warmup)) - early) * t / max(warmup, 1)
        return jnp.maximum(jnp.where(t < warmup, early, after_warmup(t)), curve.floor)

    return rate
