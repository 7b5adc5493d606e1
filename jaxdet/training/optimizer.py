"""Optimisers and learning-rate schedules, from optax."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import traverse_util
from ml_collections import ConfigDict

from jaxdet.nets.freezing import by_pattern
from jaxdet.training import curves, policies

# They live in the state, so changing them needs no new compilation.
NUMBERS = ("learning_rate", "momentum", "square_decay", "epsilon", "weight_decay", "clip_norm")


def schedule(config: ConfigDict) -> optax.Schedule:
    """The rate of each update, counted from 0, as a share of `learning_rate`."""
    settings, steps = config.optimizer, config.train.steps
    if settings.schedule == "darknet":
        return policies.schedule(config)
    if settings.schedule == "tfod":
        return curves.schedule(settings.curve, steps)
    warmup = int(settings.warmup * steps)
    drops = jnp.array([round(share * steps) - warmup for share in settings.drops])
    after = {
        "cosine": optax.cosine_decay_schedule(1.0, steps - warmup, settings.final_factor),
        "linear": optax.linear_schedule(1.0, settings.final_factor, steps - warmup),
        "steps": lambda count: settings.drop_factor ** (count >= drops).sum(),
        "constant": optax.constant_schedule(1.0),
    }[settings.schedule]
    return optax.join_schedules(
        [optax.linear_schedule(1 / (warmup + 1), 1.0, warmup), after], [warmup]
    )


def _kernels(params: Any) -> Any:
    """Biases and batch-norm scales do not decay."""
    return jax.tree.map(lambda param: param.ndim > 1, params)


def _muon(momentum: float, square_decay: float, epsilon: float) -> optax.GradientTransformation:
    """Orthogonalised momentum for dense kernels, scaled to match Adam; Adam for the rest."""

    def matrices(params: Any) -> Any:
        def axes(x: jax.Array) -> optax.contrib.MuonDimensionNumbers | None:
            dense = x.ndim > 1 and min(x.shape[-2:]) > 1
            return (
                optax.contrib.MuonDimensionNumbers(tuple(range(x.ndim - 1)), -1) if dense else None
            )

        return jax.tree.map(axes, params)

    return optax.contrib.muon(
        learning_rate=-1.0,  # Only the direction: the chain applies the rate and the sign.
        beta=momentum,
        adam_b1=momentum,
        adam_b2=square_decay,
        eps=epsilon,
        muon_weight_dimension_numbers=matrices,
        consistent_rms=0.2,
    )


def _tf_adam(momentum: float, square_decay: float, epsilon: float) -> optax.GradientTransformation:
    """Kingma and Ba (2015), the end of section 2: epsilon meets the uncorrected square."""

    def update(updates: Any, state: Any, params: Any = None) -> Any:
        corrected = epsilon / jnp.sqrt(1 - square_decay ** (state.count + 1))
        return optax.scale_by_adam(momentum, square_decay, corrected).update(updates, state)

    return optax.GradientTransformation(optax.scale_by_adam().init, update)


def _multiply(factors: Sequence[tuple[str, float]]) -> optax.GradientTransformation:
    """It comes last, so that a factor scales the decay too, as a lower rate would."""

    def scaled(updates: Any, _: Any) -> Any:
        chosen = by_pattern("optimizer.multipliers", factors, updates)
        return traverse_util.path_aware_map(
            lambda path, x: None if x is None else chosen.get(path, 1.0) * x, updates
        )

    return optax.stateless(scaled)


def build(config: ConfigDict) -> optax.GradientTransformation:
    settings = config.optimizer

    def chain(
        learning_rate: float,
        momentum: float,
        square_decay: float,
        epsilon: float,
        weight_decay: float,
        clip_norm: float,
    ) -> optax.GradientTransformation:
        decay = optax.add_decayed_weights(weight_decay, _kernels)
        rule = {
            "adamw": [optax.scale_by_adam(momentum, square_decay, epsilon), decay],
            "adam": [decay, optax.scale_by_adam(momentum, square_decay, epsilon)],
            "muon": [_muon(momentum, square_decay, epsilon), decay],
            "sgd": [decay, optax.trace(momentum)],
            "rmsprop": [
                decay,
                optax.scale_by_rms(square_decay, epsilon, eps_in_sqrt=False),
                optax.trace(momentum),
            ],
            "tf_adam": [decay, _tf_adam(momentum, square_decay, epsilon)],
            "tf_rmsprop": [decay, optax.scale_by_rms(square_decay, epsilon, initial_scale=1.0)],
        }[settings.name]
        return optax.chain(
            optax.clip_by_global_norm(jnp.where(clip_norm > 0, clip_norm, jnp.inf)),
            *rule,
            optax.scale_by_schedule(schedule(config)),
            optax.scale_by_learning_rate(learning_rate),
            # TensorFlow's RMSProp gathers whole steps, each at its own rate.
            *([optax.trace(momentum)] if settings.name == "tf_rmsprop" else []),
            *([_multiply(settings.multipliers)] if settings.multipliers else []),
        )

    return optax.inject_hyperparams(chain)(**{name: settings[name] for name in NUMBERS})
