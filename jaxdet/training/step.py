"""The one training step: `(state, batch) -> (state, metrics)`."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from ml_collections import ConfigDict

from jaxdet import devices
from jaxdet.inference import named_losses
from jaxdet.structs import Batch, Detector, Scalars, Tensor, Variables
from jaxdet.training import optimizer


class TrainState(struct.PyTreeNode):
    step: Tensor  # Updates made so far.
    seed: Tensor
    variables: Variables
    optimizer: optax.OptState
    average: Variables | None  # The moving average of `variables`, if one is kept.

    @property
    def for_inference(self) -> Variables:
        return self.variables if self.average is None else self.average


def initial_state(config: ConfigDict, variables: Variables) -> TrainState:
    return TrainState(
        step=jnp.int32(0),
        seed=jnp.uint32(config.seed),
        variables=variables,
        optimizer=optimizer.build(config.optimizer, config.train.steps).init(variables["params"]),
        average=jax.tree.map(jnp.copy, variables) if config.train.ema else None,
    )


def make_step(config: ConfigDict, detector: Detector) -> Any:
    """The jitted step. It takes over the buffers of the state that it is given."""
    update = optimizer.build(config.optimizer, config.train.steps).update
    schedule = optimizer.schedule(config.optimizer, config.train.steps)

    def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, Scalars]:
        step, params = state.step, state.variables["params"]
        apply_key, loss_key = jax.random.split(jax.random.fold_in(jax.random.key(state.seed), step))

        def objective(params: Any) -> tuple[jax.Array, tuple[Variables, Scalars]]:
            variables, truth = {**state.variables, "params": params}, batch.truth
            outputs, changed = detector.apply(
                variables,
                batch.images,
                batch.sizes,
                train=True,
                step=step,
                key=apply_key,
                truth=truth,
            )
            terms, metrics = detector.loss(outputs, truth, params=params, step=step, key=loss_key)
            losses = named_losses(terms)
            return losses["loss"], (changed, losses | metrics)

        gradients, (changed, metrics) = jax.grad(objective, has_aux=True)(params)
        updates, optimizer_state = update(gradients, state.optimizer, params)
        variables = {**state.variables, **changed, "params": optax.apply_updates(params, updates)}
        average = state.average
        if average is not None:
            # The decay ramps up, so that the random start is soon forgotten.
            decay = jnp.minimum(config.train.ema, (1 + step) / (10 + step))
            average = optax.incremental_update(variables, average, 1 - decay)
        metrics["gradient_norm"] = optax.tree.norm(gradients)
        metrics["learning_rate"] = state.optimizer.hyperparams["learning_rate"] * schedule(step)
        return TrainState(step + 1, state.seed, variables, optimizer_state, average), metrics

    return jax.jit(
        train_step,
        in_shardings=(devices.replicated(), devices.by_image()),
        out_shardings=devices.replicated(),
        donate_argnums=0,
    )
