"""Scoring a run's checkpoints: within the loop, or from another process that follows it."""

import logging
import time
from collections.abc import Callable, Iterator

import jax

from jaxdet import devices, evaluation, hosts
from jaxdet.config import uses_average
from jaxdet.data.dataset import Dataset
from jaxdet.errors import UserError
from jaxdet.inference import Model
from jaxdet.structs import Instances
from jaxdet.training import checkpoints, stopping
from jaxdet.training.journal import Journal, last_step, read_scores
from jaxdet.training.workdir import Workdir
from jaxdet.viz.drawing import SHOWN, draw, sheet

log = logging.getLogger(__name__)

_POLL = 2.0  # Seconds.


def score_split(
    model: Model,
    name: str,
    split: Dataset,
    journal: Journal,
    say: Callable[[str], None],
    check: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    """Its losses and scores. Its first images go to TensorBoard. `check` may cut it short."""
    pictures, settings = {}, model.config.eval

    def picture(index: int, found: Instances) -> None:
        check()
        if index < settings.drawn:
            found = found.take(found.scores >= settings.threshold)
            _, image, truth = split.example(index, masks=settings.beside_truth)
            best = found.take(slice(settings.drawn_boxes or None))
            pictures[index] = draw(image, best, model.class_names, SHOWN)
            if settings.beside_truth:
                beside = draw(image, truth, split.class_names, SHOWN)
                pictures[index] = sheet([pictures[index], beside], columns=2)

    scores, losses, _ = model.evaluate(split, picture)
    shares = hosts.on_each(lambda: [pictures[index] for index in sorted(pictures)])
    journal.pictures(model.step, name, [one for share in shares for one in share])
    headlines = {"AP50", "mask/AP", "mask/AP50"}
    headlines |= {evaluation.protocol(protocol).headline for protocol in model.protocols}
    summary = "  ".join(f"{key} {value:.3f}" for key, value in scores.items() if key in headlines)
    say(f"step {model.step}  {name}: {summary}  loss {losses['loss']:.3f}")
    return losses | scores


def await_checkpoint(workdir: Workdir, after: int, timeout: float) -> list[int]:
    """The steps past `after`, once there are any; or none, after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (steps := [step for step in checkpoints.saved_steps(workdir) if step > after]):
        if time.monotonic() >= deadline:
            break
        time.sleep(min(_POLL, timeout))
    return steps


def follow(
    model: Model, workdir: Workdir, name: str, split: Dataset, timeout: float
) -> Iterator[dict[str, float]]:
    """Score each checkpoint that has no score yet, up to the run's last step.

    The record is kept apart from the trainer's, in `followed/NAME`. A checkpoint that the trainer
    deletes before its turn is passed over, and so is a damaged one.
    """
    own, averaged = Workdir(workdir.path / "followed" / name), uses_average(model.config)
    with own.claim():
        (journal := Journal(own, done := last_step(own))).rewind([name])
        if done:
            log.info("Checkpoints up to step %d have their scores, in %s.", done, own.metrics)
            yield read_scores(own, done, name)
        while not stopping.has_ended(workdir, done):
            if not (steps := await_checkpoint(workdir, done, timeout)):
                log.warning("No new checkpoint for %g seconds. Stopping.", timeout)
                return
            done = steps[0]
            try:
                model.step, variables = checkpoints.read_variables(workdir, done, averaged)
            except UserError as error:
                if done in checkpoints.saved_steps(workdir):
                    log.warning("%s It is passed over.", str(error).partition("\n")[0])
                continue
            model.variables = jax.device_put(variables, devices.replicated())
            figures = score_split(model, name, split, journal, lambda line: print(line, flush=True))
            journal.scalars(done, {name: figures})
            yield figures
