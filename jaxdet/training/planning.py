"""A run before its first step: its data, its resolved config, and how far its workdir has come."""

import logging
from typing import Any, NamedTuple

import jax
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from jaxdet import hosts
from jaxdet.config import as_plain
from jaxdet.data import audit, canvases
from jaxdet.data.dataset import Dataset
from jaxdet.data.splits import SAMPLE, Splits
from jaxdet.inference import Model
from jaxdet.nets.freezing import frozen_paths
from jaxdet.structs import Variables
from jaxdet.training import checkpoints, provenance, resuming, start, stopping
from jaxdet.training.journal import read_rows
from jaxdet.training.workdir import Workdir

log = logging.getLogger(__name__)


class Plan(NamedTuple):
    """A run whose data is read, and whose config agrees with what its workdir holds."""

    config: ConfigDict  # Resolved.
    workdir: Workdir
    dataset: Dataset
    scored: dict[str, Dataset]
    sampled: dict[str, Dataset]  # Scored too, but never judged by.
    fingerprints: provenance.Fingerprints
    latest: int  # The step of the latest checkpoint,
    done: int  # and of the latest that is whole.
    history: list[tuple[int, float]]  # The scores up to there,
    running_loss: float | None  # and the loss's moving average.


def plan(config: ConfigDict, workdir: Workdir) -> Plan:
    """It writes nothing."""
    splits = Splits(config)
    dataset = splits.for_training()
    scored = {name: splits.for_scoring(name, dataset.class_names) for name in splits.eval_names}
    config = start.resolve(config, dataset, scored)
    sampled = {SAMPLE: splits.split(SAMPLE)} if config.eval.train_sample else {}
    config.data.fingerprint = splits.fingerprint()
    used = scored | {splits.train_name: dataset}
    fingerprints = {name: provenance.fingerprint(split) for name, split in used.items()}
    fields = flatten_dict(as_plain(config), sep=".")
    hosts.check_same(
        {"--workdir": workdir.path.name}
        | {field: value for field, value in fields.items() if field not in resuming.LOCAL}
        | {f"the split '{name}'": value for name, value in fingerprints.items()}
    )
    past = hosts.on_main(lambda: _past(workdir, config, fingerprints))
    return Plan(config, workdir, dataset, scored, sampled, fingerprints, **past)


def _past(
    workdir: Workdir, config: ConfigDict, fingerprints: provenance.Fingerprints
) -> dict[str, Any]:
    """The last fields of a plan, in the lists and dictionaries that can cross between hosts."""
    latest, done, rows = checkpoints.latest_step(workdir), checkpoints.resumable_step(workdir), []
    if done:
        resuming.check(workdir, config, fingerprints, done)
        rows = [row for row in read_rows(workdir) if row["step"] <= done]
    return dict(
        latest=latest,
        done=done,
        history=[[step, score] for step, score in stopping.history(rows, config, done).items()],
        running_loss=rows[-1].get("train/running_loss") if rows else None,
    )


def describe(run: Plan, model: Model, variables: Variables) -> None:
    config, dataset = run.config, run.dataset
    boxes, _ = audit.placed_boxes(dataset, config.data)
    for remark in audit.remarks(dataset, run.scored, boxes):
        log.warning("%s", remark)
    if (most := config.data.max_objects) > 100:
        log.info("Images hold up to %d objects. NMS keeps %d.", most, model.max_detections())
    frozen = frozen_paths(config.train, variables)
    sizes = {path: x.size for path, x in flatten_dict({"params": variables["params"]}).items()}
    if held := sum(size for path, size in sizes.items() if path in frozen):
        log.info(f"{held:,} parameters are frozen.")
    parameters = sum(sizes.values()) - held
    train, windows = config.train, canvases.windows(dataset, config.data)
    shapes = ", ".join(f"{w}x{h}" for h, w in canvases.grouped(windows, config.data))
    if drawn := [f"{w}x{h}" for h, w in canvases.multiscale(config.data)]:
        shapes = f"{len(drawn)} size(s) from {drawn[0]} to {drawn[-1]}, scored at {shapes}"
    spread = f" of {jax.process_count()} processes" if jax.process_count() > 1 else ""
    log.info(
        f"Training {parameters:,} parameters on {len(dataset)} images of "
        f"{len(dataset.class_names)} classes: {train.steps} steps of {train.batch_size} images "
        f"at {shapes}, on {jax.device_count()} {jax.default_backend()} device(s){spread}."
    )


def memory_advice(run: Plan) -> str:
    train = run.config.train
    own = train.batch_size // jax.device_count()
    fitting = (
        n
        for n in range(train.accumulate + 1, own + 1)
        if own % n == 0 and train.batch_size // n % train.norm_splits == 0
    )
    lines = [f"In training, a device takes {own // train.accumulate} image(s) at a time."]
    if parts := next(fitting, 0):
        lines.append(f"--config.train.accumulate={parts} passes the same batch in {parts} parts.")
    else:
        lines.append("train.accumulate cannot divide that further. Lower data.size.")
    if checkpoints.latest_step(run.workdir):
        lines.append(
            f"That takes a new --workdir, and --config.init.checkpoint={run.workdir.path}."
        )
    lines.append("model.style.remat and train.fsdp save memory too, and a run resumes with either.")
    return "\n".join(lines)
