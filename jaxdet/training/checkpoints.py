"""Orbax checkpoints. Each holds `variables`, `optimizer` and, if one is kept, `average`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from ml_collections import ConfigDict
from orbax.checkpoint import checkpoint_managers as policies

from jaxdet import devices
from jaxdet.errors import UserError
from jaxdet.structs import Variables
from jaxdet.training.step import TrainState
from jaxdet.training.workdir import Workdir

_ITEMS = ("variables", "optimizer", "average")


def _score(metrics: dict[str, float]) -> float:
    return metrics["score"]


def _manager(workdir: Workdir, **options: Any) -> ocp.CheckpointManager:
    return ocp.CheckpointManager(
        workdir.checkpoints,
        options=ocp.CheckpointManagerOptions(best_fn=_score, best_mode="max", **options),
        item_handlers={item: ocp.StandardCheckpointHandler() for item in _ITEMS},
    )


def _items(state: TrainState) -> dict[str, Any]:
    return {item: tree for item in _ITEMS if (tree := getattr(state, item)) is not None}


def writer(workdir: Workdir, config: ConfigDict) -> ocp.CheckpointManager:
    """A context manager that saves in the background and keeps the recent, periodic and best."""
    # `max_to_keep` with a `best_fn` would delete the latest checkpoint, which resuming needs.
    keep: list[Any] = [
        policies.LatestN(config.train.keep),
        policies.BestN(get_metric_fn=_score, n=1, keep_checkpoints_without_metrics=False),
    ]
    if config.train.keep_every:
        keep.append(policies.EveryNSteps(config.train.keep_every))
    return _manager(
        workdir,
        preservation_policy=policies.AnyPreservationPolicy(keep),
        cleanup_tmp_directories=True,
    )


def save(manager: ocp.CheckpointManager, step: int, state: TrainState, score: float | None) -> None:
    items = {item: ocp.args.StandardSave(tree) for item, tree in _items(state).items()}
    metrics = None if score is None else {"score": score}
    if not manager.save(step, args=ocp.args.Composite(**items), metrics=metrics, force=True):
        raise RuntimeError(f"Orbax declined to save step {step}.")


@contextlib.contextmanager
def _reader(workdir: Workdir) -> Iterator[ocp.CheckpointManager]:
    try:
        # Reading writes nothing either way, and `read_only=True` logs three warnings.
        with _manager(workdir, create=False) as manager:
            yield manager
    except UserError:
        raise
    except Exception as error:  # Orbax reports a damaged file as a bare Exception.
        steps = ", ".join(map(str, saved_steps(workdir)))
        raise UserError(
            f"Cannot read a checkpoint in {workdir.checkpoints} ({type(error).__name__}): it is "
            f"damaged.\nThe steps there are {steps}. Choose another with --checkpoint, or move the "
            "damaged one away to resume from the one before."
        ) from error


def _restore(manager: ocp.CheckpointManager, step: int, items: dict[str, Any]) -> Any:
    """Targets with shardings let a checkpoint open on other devices than it was saved from."""
    sharding = devices.replicated()
    targets = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), items
    )
    args = {item: ocp.args.StandardRestore(target) for item, target in targets.items()}
    return manager.restore(step, args=ocp.args.Composite(**args))


def saved_steps(workdir: Workdir) -> list[int]:
    return (
        sorted(ocp.utils.checkpoint_steps(workdir.checkpoints))
        if workdir.checkpoints.is_dir()
        else []
    )


def latest_step(workdir: Workdir) -> int:
    return max(saved_steps(workdir), default=0)


def read_state(workdir: Workdir, step: int, like: TrainState, seed: int) -> TrainState:
    with _reader(workdir) as manager:
        items = _restore(manager, step, _items(like))
    state = like.replace(step=np.int32(step), seed=np.uint32(seed), **items)
    return jax.device_put(state, devices.replicated())


def read_variables(
    workdir: Workdir, checkpoint: int | str, averaged: bool
) -> tuple[int, Variables]:
    """The step that `best`, `latest` or a number stands for, and its variables for inference."""
    if not (steps := saved_steps(workdir)):
        raise UserError(f"{workdir.path} has no checkpoint yet. Train it first.")
    if str(checkpoint) not in (choices := ["best", "latest", *map(str, steps)]):
        raise UserError(
            f"{workdir.path} has no checkpoint '{checkpoint}'. Choose from: {', '.join(choices)}."
        )
    with _reader(workdir) as manager:
        named = {"best": manager.best_step() or steps[-1], "latest": steps[-1]}
        step = int(named.get(str(checkpoint), checkpoint))
        item, stored = "average" if averaged else "variables", manager.item_metadata(step)
        if averaged and "average" not in stored.keys():  # noqa: SIM118  (It is not a dictionary.)
            raise UserError(f"train.ema: {workdir.path} was trained without a moving average.")
        return step, _restore(manager, step, {item: stored[item].tree})[item]
