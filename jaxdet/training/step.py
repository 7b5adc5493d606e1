"""The one training step: `(state, batch) -> (state, metrics)`."""

import contextlib
import functools
from collections.abc import Callable, Container
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from ml_collections import ConfigDict

from jaxdet import devices
from jaxdet.engine import named_losses
from jaxdet.nets.freezing import Path, frozen_paths
from jaxdet.nets.layers import norm_options
from jaxdet.structs import Batch, Detector, Scalars, Tensor, Variables
from jaxdet.tracing import abstract_variables
from jaxdet.training import optimizer


class TrainState(struct.PyTreeNode):
    step: Tensor  # Updates made so far.
    seed: Tensor
    variables: Variables
    optimizer: optax.OptState  # It holds nothing for frozen parameters.
    average: Variables | None  # The moving average of `variables`, if one is kept.

    def trees(self) -> dict[str, Any]:
        """What a checkpoint holds."""
        every = dict(variables=self.variables, optimizer=self.optimizer, average=self.average)
        return {name: tree for name, tree in every.items() if tree is not None}


def _without(frozen: Container[Path], variables: Variables) -> Variables:
    """None in place of each frozen array, which JAX and optax then pass over."""
    return jax.tree.map_with_path(
        lambda path, x: None if tuple(getattr(k, "key", k) for k in path) in frozen else x,
        variables,
    )


def _filled(partial: Any, whole: Any) -> Any:
    return jax.tree.map(
        lambda x, y: y if x is None else x, partial, whole, is_leaf=lambda x: x is None
    )


def initial_state(config: ConfigDict, variables: Variables) -> TrainState:
    trained = _without(frozen_paths(config.train, variables), variables)["params"]
    return TrainState(
        step=jnp.int32(0),
        seed=jnp.uint32(config.seed),
        variables=variables,
        optimizer=optimizer.build(config).init(trained),
        average=jax.tree.map(jnp.copy, variables) if config.train.ema else None,
    )


def _norms(train: ConfigDict, step: Tensor) -> contextlib.AbstractContextManager:
    """Under `norm_warmup`, stored statistics span no more than the last tenth of the run so far.

    At a momentum of 0.9997 they would otherwise hold their initial values for some 20,000 steps.
    """
    options: dict[str, Any] = {"most_momentum": step / (10 + step)} if train.norm_warmup else {}
    options |= {"splits": train.norm_splits} if train.norm_splits > 1 else {}
    return norm_options(**options) if options else contextlib.nullcontext()


def abstract_state(config: ConfigDict, detector: Detector) -> TrainState:
    variables = abstract_variables(config, detector)
    return jax.eval_shape(functools.partial(initial_state, config), variables)


def layout(config: ConfigDict, tree: Any) -> Any:
    """The sharding of each array of a state, or of a part of one."""
    return jax.tree.map(
        devices.by_weight if config.train.fsdp else lambda _: devices.replicated(), tree
    )


def make_gradients(config: ConfigDict, detector: Detector) -> Callable[..., Any]:
    """`(variables, batch, step, seed) -> (gradients, (model state, metrics))`, as a step has them.

    A frozen parameter's gradient is None.
    """
    count = config.train.accumulate

    def objective(
        trained: Any, variables: Variables, batch: Batch, step: Tensor, key: jax.Array
    ) -> tuple[jax.Array, tuple[Variables, Scalars]]:
        params, (apply_key, loss_key) = _filled(trained, variables["params"]), jax.random.split(key)
        with _norms(config.train, step):
            outputs, changed = detector.apply(
                {**variables, "params": params},
                batch.images,
                batch.sizes,
                train=True,
                step=step,
                key=apply_key,
                truth=batch.truth,
            )
        terms, metrics = detector.loss(outputs, batch.truth, params=params, step=step, key=loss_key)
        losses = named_losses(terms)
        return losses["loss"], (changed, losses | metrics)

    def gradients_of(
        variables: Variables, batch: Batch, step: Tensor, seed: Tensor
    ) -> tuple[Any, tuple[Variables, Scalars]]:
        """Means over the batch's parts, which run one after another and so share their memory."""
        if config.train.fsdp:  # Or the partitioner might bring the images to the weights.
            variables = jax.lax.with_sharding_constraint(variables, devices.replicated())
        trained = _without(frozen_paths(config.train, variables), variables)["params"]
        key = jax.random.fold_in(jax.random.key(seed), step)
        gradient = jax.grad(objective, has_aux=True)
        if count == 1:
            return gradient(trained, variables, batch, step, key)

        def add(carry: tuple[Any, Variables], part: tuple[Batch, Tensor]) -> tuple[tuple, Scalars]:
            total, state = carry
            own, (changed, metrics) = gradient(trained, variables | state, part[0], step, part[1])
            return (optax.tree.add_scale(total, 1 / count, own), state | changed), metrics

        # A part takes every `count`-th image, so that each device keeps its own.
        parts = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), batch)
        state = {name: tree for name, tree in variables.items() if name != "params"}
        start, keys = (optax.tree.zeros_like(trained), state), jax.random.split(key, count)
        (total, state), metrics = jax.lax.scan(add, start, (parts, keys))
        return total, (state, jax.tree.map(jnp.mean, metrics))

    return gradients_of


def make_step(config: ConfigDict, detector: Detector) -> Any:
    """The jitted step. It takes over the buffers of the state that it is given."""
    gradients_of, update = make_gradients(config, detector), optimizer.build(config).update
    schedule = optimizer.schedule(config)

    def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, Scalars]:
        step, old = state.step, state.variables
        frozen = frozen_paths(config.train, old)
        trained = _without(frozen, old)["params"]
        gradients, (changed, metrics) = gradients_of(old, batch, step, state.seed)
        if config.train.fsdp:
            gradients = jax.lax.with_sharding_constraint(gradients, layout(config, gradients))
        updates, optimizer_state = update(gradients, state.optimizer, trained)
        new = _without(frozen, {**old, **changed, "params": optax.apply_updates(trained, updates)})
        average = state.average
        if average is not None:
            # The decay ramps up, so that the random start is soon forgotten.
            decay = jnp.minimum(config.train.ema, (1 + step) / (10 + step))
            moved = optax.incremental_update(new, _without(frozen, average), 1 - decay)
            average = _filled(moved, average)  # Averaging a constant would let rounding move it.
        metrics["gradient_norm"] = optax.tree.norm(gradients)
        metrics["learning_rate"] = state.optimizer.hyperparams["learning_rate"] * schedule(step)
        variables = _filled(new, old)
        return TrainState(step + 1, state.seed, variables, optimizer_state, average), metrics

    spread = devices.replicated()
    if config.train.fsdp:
        spread = layout(config, abstract_state(config, detector))
    return jax.jit(
        train_step,
        in_shardings=(spread, devices.by_image()),
        out_shardings=(spread, devices.replicated()),
        donate_argnums=0,
        compiler_options=devices.compiler_options(config.train.deterministic),
    )
