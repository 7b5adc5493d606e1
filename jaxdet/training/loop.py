"""The training loop, for every detector."""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any

import grain
import jax
from ml_collections import ConfigDict

from jaxdet import devices, hosts
from jaxdet.data import loader
from jaxdet.data.prefetching import prefetched
from jaxdet.data.splits import SAMPLE
from jaxdet.errors import UserError
from jaxdet.progress import Progress
from jaxdet.tracing import check_sizes
from jaxdet.training import checkpoints, provenance, resuming, start, stopping
from jaxdet.training.feeding import fed
from jaxdet.training.journal import Journal
from jaxdet.training.monitoring import Monitor
from jaxdet.training.planning import Plan, describe, memory_advice
from jaxdet.training.programs import Program
from jaxdet.training.saving import Saver
from jaxdet.training.scoring import score_split
from jaxdet.training.signals import Signals
from jaxdet.training.step import TrainState
from jaxdet.training.tally import Tally
from jaxdet.transfer import Weights

log = logging.getLogger(__name__)

ReadWeights = Callable[[ConfigDict], Weights]


def prepare(
    run: Plan, read_weights: ReadWeights, program: Program
) -> tuple[TrainState, checkpoints.Rows, grain.MapDataset]:
    """The state to go on from, its unlogged metrics, and this process's share of the batches left.

    The step is seen to take them, and nothing is written.
    """
    config, detector, size = run.config, program.model.detector, run.config.train.batch_size
    check_sizes(config, detector, training=True)

    def fresh() -> Any:
        weights = read_weights(config) if config.init.checkpoint else None
        return jax.device_get(start.initial_variables(config, detector, weights))

    if run.done:
        state, unlogged = start.resumed(config, detector, run.workdir, run.done)
    else:
        state, unlogged = start.placed(config, hosts.on_main(fresh)), []
    shares = loader.train_batches(run.dataset, config, hosts.share(size))[run.done :]
    with prefetched(shares[:1], config.data) as first:
        batch = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype), next(first)
        )
    program.step.trace(state, batch)
    return state, unlogged, shares


def train(
    run: Plan,
    read_weights: ReadWeights,
    program_for: Callable[[ConfigDict], Program] = Program.of,
    is_hopeless: Callable[[stopping.History], bool] = lambda _: False,
) -> None:
    """Train to `train.steps`, from the workdir's latest whole checkpoint if it has one.

    Args:
        read_weights: Opens `init.checkpoint`, which only a run at step 0 needs.
        program_for: May hand over what another run has compiled.
        is_hopeless: Judges the scores so far, and so may end the run.
    """
    config, workdir, done, history = run.config, run.workdir, run.done, dict(run.history)
    steps, periods = config.train.steps, (config.train.checkpoint_every, config.train.keep_every)
    if stopping.is_last(done, history, config):
        hosts.on_main(lambda: _leave_finished(run))
        return
    if is_hopeless(history):
        return
    if done:
        log.info("Resuming at step %d.", done)
    else:
        hosts.on_main(lambda: resuming.check_restart(workdir))

    with contextlib.ExitStack() as stack:
        stack.enter_context(devices.explaining_memory(lambda: memory_advice(run)))
        model, train_step = program = program_for(config)
        state, unlogged, shares = prepare(run, read_weights, program)
        describe(run, model, state.variables)
        signals = stack.enter_context(Signals())
        journal = Journal(workdir, done)
        hosts.on_main(lambda: _take_over(run, journal, stack))
        saver = stack.enter_context(Saver(workdir, config.train, done))
        monitor = stack.enter_context(Monitor(model, workdir, journal, done))
        progress = stack.enter_context(
            Progress(done, steps, config.train.batch_size, is_shown=hosts.is_main())
        )
        batches = stack.enter_context(fed(shares, config.data, signals.check))
        tally = Tally(done, unlogged, run.running_loss, functools.partial(_images_of, run))
        for step in range(done + 1, steps + 1):
            with saver.on_fault(functools.partial(tally.checkpoint, state)):
                batch = next(batches)
            evaluating = step == steps or step % config.eval.every == 0
            saving = evaluating or any(period and step % period == 0 for period in periods)
            # A checkpoint comes with its scores. If scoring is cut short, this one is saved.
            before = tally.checkpoint(state) if evaluating else None
            monitor.before(step, state, batch)
            state, metrics = train_step(state, batch)
            signals.defer()
            tally.add(metrics)
            if not saving and step % config.train.log_every:
                progress.update(step)
                continue

            rows = {"train": tally.line()}
            progress.update(step, rows["train"]["loss"])
            checkpoint = tally.checkpoint(state) if saving else None
            if before and checkpoint:
                with saver.on_fault(before):
                    model.step, model.variables = step, checkpoint.for_inference(config)
                    for name, split in (run.scored | run.sampled).items():
                        figures = score_split(
                            model, name, split, journal, progress.say, signals.check
                        )
                        rows[name] = figures | rows.get(name, {})
                name, figure = stopping.criterion(config)
                history[step], model.variables = rows[name][figure], {}
            saver.check()
            journal.scalars(step, rows, durable=saving)
            if checkpoint:
                score = history.get(step) if config.eval.keep_best else None
                saver.save(checkpoint._replace(score=score))
            if evaluating and step < steps and stopping.has_stalled(history, config):
                progress.say(f"Stopping early: no gain in {config.train.patience} evaluation(s).")
                break
            if evaluating and step < steps and is_hopeless(history):
                break
        saver.wait()
        hosts.on_each(signals.check)


def _take_over(run: Plan, journal: Journal, stack: contextlib.ExitStack) -> None:
    """Claim the workdir, and put it back to the step that the run goes on from."""
    workdir = run.workdir
    stack.enter_context(workdir.claim())
    if checkpoints.latest_step(workdir) != run.latest:
        raise UserError(f"Another process has just trained in {workdir.path}. Run this again.")
    workdir.write_config(run.config)
    workdir.checkpoints.mkdir(exist_ok=True)
    provenance.record(workdir, run.config, run.done, run.fingerprints)
    checkpoints.set_aside(workdir, after=run.done)
    journal.rewind({"train", SAMPLE, *run.scored})


def _leave_finished(run: Plan) -> None:
    train, workdir = run.config.train, run.workdir
    is_early = run.done < train.steps
    how, limit = ("stopped early", "patience") if is_early else ("has finished", "steps")
    with workdir.claim():
        train.steps = workdir.read_config()["train"]["steps"]
        workdir.write_config(run.config)  # The dataset may have moved.
    log.info("%s %s, at step %d. To train on, raise train.%s.", workdir.path, how, run.done, limit)


def _images_of(run: Plan, step: int) -> list[str]:
    own = hosts.share(run.config.train.batch_size)
    shares = hosts.on_each(lambda: loader.image_names(run.dataset, run.config, step - 1, own))
    return [*dict.fromkeys(name for share in shares for name in share)]
