"""The training loop, for every detector."""

import contextlib
import logging
import math
from collections.abc import Callable
from typing import NamedTuple

import grain
import jax
import numpy as np
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from jaxdet.data import audit, canvases, loader
from jaxdet.data.dataset import Dataset
from jaxdet.data.splits import SAMPLE, Splits
from jaxdet.errors import DivergedError, UserError
from jaxdet.inference import Model, check_sizes
from jaxdet.nets.freezing import frozen_paths
from jaxdet.progress import Progress
from jaxdet.structs import Scalars
from jaxdet.training import checkpoints, start, stopping
from jaxdet.training.journal import Journal, read_scores
from jaxdet.training.monitoring import Monitor
from jaxdet.training.programs import Program
from jaxdet.training.scoring import score_split
from jaxdet.training.step import TrainState
from jaxdet.training.workdir import Workdir
from jaxdet.transfer import Weights

log = logging.getLogger(__name__)

ReadWeights = Callable[[ConfigDict], Weights]


class Plan(NamedTuple):
    """A run whose data is read, and whose config agrees with what its workdir holds."""

    config: ConfigDict  # Resolved.
    workdir: Workdir
    dataset: Dataset
    scored: dict[str, Dataset]
    sampled: dict[str, Dataset]  # Scored too, but never judged by.
    done: int  # The step of the latest checkpoint.


def plan(config: ConfigDict, workdir: Workdir) -> Plan:
    """It writes nothing."""
    splits = Splits(config)
    dataset = splits.for_training()
    scored = {name: splits.for_scoring(name, dataset.class_names) for name in splits.eval_names}
    config = start.resolve(config, dataset, scored)
    sampled = {SAMPLE: splits.split(SAMPLE)} if config.eval.train_sample else {}
    config.data.fingerprint = splits.fingerprint()
    if done := checkpoints.latest_step(workdir):
        workdir.check_resumable(config)
    return Plan(config, workdir, dataset, scored, sampled, done)


def prepare(
    run: Plan, read_weights: ReadWeights, program: Program
) -> tuple[TrainState, grain.MapDataset]:
    """The state to go on from, and all the batches, once the step takes them. It writes nothing."""
    config, detector = run.config, program.model.detector
    check_sizes(config, detector, training=True)
    if run.done:
        state = start.resumed_state(config, detector, run.workdir, run.done)
    else:
        weights = read_weights(config) if config.init.checkpoint else None
        state = start.placed(config, start.initial_variables(config, detector, weights))
    batches = loader.train_batches(run.dataset, config)
    program.step.trace(state, batches[run.done])
    return state, batches


def train(
    run: Plan,
    read_weights: ReadWeights,
    program_for: Callable[[ConfigDict], Program] = Program.of,
    is_hopeless: Callable[[stopping.History], bool] = lambda _: False,
) -> None:
    """Train to `train.steps`, from the workdir's latest checkpoint if it has one.

    Args:
        read_weights: Opens `init.checkpoint`, which only a run at step 0 needs.
        program_for: May hand over what another run has compiled.
        is_hopeless: Judges the scores so far, and so may end the run.
    """
    config, workdir, dataset, scored, sampled, done = run
    steps, history = config.train.steps, stopping.history(workdir, config, done)
    if done >= steps or stopping.has_stalled(history, config):
        how, limit = ("has finished", "steps") if done >= steps else ("stopped early", "patience")
        with workdir.claim():
            config.train.steps = workdir.read_config()["train"]["steps"]
            workdir.write_config(config)  # The dataset may have moved.
        log.info("%s %s, at step %d. To train on, raise train.%s.", workdir.path, how, done, limit)
        return
    if is_hopeless(history):
        return
    if done:
        log.info("Resuming at step %d.", done)
    model, train_step = program = program_for(config)
    state, batches = prepare(run, read_weights, program)
    model.variables = state.for_inference(config)
    _describe(model, dataset, scored)

    with contextlib.ExitStack() as stack:
        stack.enter_context(workdir.claim())
        if checkpoints.latest_step(workdir) != done:
            raise UserError(f"Another process has just trained in {workdir.path}. Run this again.")
        workdir.write_config(config)
        manager = stack.enter_context(checkpoints.writer(workdir, config))
        journal = stack.enter_context(contextlib.closing(Journal(workdir, done)))
        monitor = stack.enter_context(Monitor(model, workdir, journal, done))
        progress = stack.enter_context(Progress(done, steps, config.train.batch_size))
        stream = stack.enter_context(loader.prefetched(batches[done:], config.data.workers))
        recent, running = [], read_scores(workdir, done, "train").get("running_loss")
        for step, batch in zip(range(done + 1, steps + 1), stream, strict=False):
            monitor.before(step, state, batch)
            state, metrics = train_step(state, batch)
            recent.append(metrics)
            evaluating = step == steps or step % config.eval.every == 0
            saving = evaluating or any(
                period and step % period == 0
                for period in (config.train.checkpoint_every, config.train.keep_every)
            )
            if not saving and step % config.train.log_every:
                progress.update(step)
                continue

            rows, recent = {"train": _mean(recent, step, running)}, []
            running = rows["train"]["running_loss"]
            progress.update(step, rows["train"]["loss"])
            model.variables, model.step = state.for_inference(config), step
            for name, split in (scored | sampled).items() if evaluating else ():
                figures = score_split(model, name, split, journal, progress.say)
                rows[name] = figures | rows.get(name, {})
            journal.scalars(step, rows)
            if evaluating:
                name, figure = stopping.criterion(config)
                history[step] = rows[name][figure]
            if saving:
                score = history.get(step) if config.eval.keep_best else None
                checkpoints.save(manager, step, state, score)
            if evaluating and step < steps and stopping.has_stalled(history, config):
                progress.say(f"Stopping early: no gain in {config.train.patience} evaluation(s).")
                break
            if evaluating and step < steps and is_hopeless(history):
                break


def _describe(model: Model, dataset: Dataset, scored: dict[str, Dataset]) -> None:
    config = model.config
    boxes, _ = audit.placed_boxes(dataset, config.data)
    for remark in audit.remarks(dataset, scored, boxes):
        log.warning("%s", remark)
    if (most := config.data.max_objects) > 100:
        log.info("Images hold up to %d objects. NMS keeps %d.", most, model.max_detections())
    frozen = frozen_paths(config.train, model.variables)
    sizes = {
        path: x.size for path, x in flatten_dict({"params": model.variables["params"]}).items()
    }
    if held := sum(sizes.pop(path, 0) for path in frozen):
        log.info(f"{held:,} parameters are frozen.")
    parameters = sum(sizes.values())
    train, windows = config.train, canvases.windows(dataset, config.data)
    shapes = ", ".join(f"{w}x{h}" for h, w in canvases.grouped(windows, config.data))
    if drawn := [f"{w}x{h}" for h, w in canvases.multiscale(config.data)]:
        shapes = f"{len(drawn)} size(s) from {drawn[0]} to {drawn[-1]}, scored at {shapes}"
    log.info(
        f"Training {parameters:,} parameters on {len(dataset)} images of "
        f"{len(dataset.class_names)} classes: {train.steps} steps of {train.batch_size} images "
        f"at {shapes}, on {jax.device_count()} {jax.default_backend()} device(s)."
    )


def _mean(recent: list[Scalars], step: int, running: float | None) -> dict[str, float]:
    """The metrics of the last steps, averaged. Stops the run before it saves a diverged state.

    `running` is Darknet's moving average of the loss, as it was before them.
    """
    rows = jax.device_get(recent)
    for at, row in enumerate(rows, step - len(rows) + 1):
        if broken := [name for name, value in row.items() if not math.isfinite(value)]:
            raise DivergedError(
                f"Training diverged at step {at}: {', '.join(broken)} not finite.\n"
                "Lower optimizer.learning_rate, or lengthen the warm-up, in a new --workdir."
            )
        running = float(
            row["loss"] if running is None else 0.9 * running + 0.1 * row["loss"].item()
        )
    means = {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}
    return means | {
        "learning_rate": float(rows[-1]["learning_rate"]),
        "running_loss": running or 0.0,
    }
