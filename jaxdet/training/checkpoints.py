"""Orbax checkpoints, which appear whole or not at all, and are verified before they are read.

They hold NumPy arrays, which one process writes. So a checkpoint knows nothing of the devices that
it came from, and a save needs nothing of the other hosts, which may be gone.
"""

import contextlib
import hashlib
import itertools
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from ml_collections import ConfigDict

from jaxdet import devices
from jaxdet.config import uses_average
from jaxdet.errors import UserError, first_few
from jaxdet.structs import Variables
from jaxdet.training.durable import sync
from jaxdet.training.workdir import Workdir

log = logging.getLogger(__name__)

_TREES = ("variables", "optimizer", "average")
_SUMS = "SHA256SUMS"

Rows = list[dict[str, float]]


class Checkpoint(NamedTuple):
    step: int
    trees: dict[str, Any]  # Those of the state, on the host.
    unlogged: Rows  # The metrics of the steps since the last line of `metrics.jsonl`.
    score: float | None = None  # What the best one is chosen by.

    def for_inference(self, config: ConfigDict) -> Variables:
        variables = self.trees["average" if uses_average(config) else "variables"]
        return jax.device_put(variables, devices.replicated(local=True))


class DamagedError(UserError):
    def __init__(self, folder: Path, cause: str) -> None:
        super().__init__(f"Cannot read a checkpoint: {folder} is damaged ({cause}).")


def _checkpointer() -> ocp.Checkpointer:
    index = jax.process_index()
    alone: Any = dict(
        multiprocessing_options=ocp.options.MultiprocessingOptions(
            primary_host=index, active_processes={index}, barrier_sync_key_prefix=f"jaxdet{index}"
        )
    )
    handlers: Any = {item: ocp.StandardCheckpointHandler(**alone) for item in _TREES}
    handlers |= {item: ocp.JsonCheckpointHandler(item, **alone) for item in ("metrics", "unlogged")}
    options = ocp.CompositeOptions(**alone)
    return ocp.Checkpointer(
        ocp.CompositeCheckpointHandler(composite_options=options, **handlers), **alone
    )


def _listing(folder: Path) -> Iterator[bytes]:
    """The lines that `sha256sum` would print."""
    for path in sorted({*filter(Path.is_file, folder.rglob("*"))} - {folder / _SUMS}):
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        yield os.fsencode(f"{digest}  {path.relative_to(folder).as_posix()}")


def write(workdir: Workdir, checkpoint: Checkpoint) -> None:
    items: Any = {item: ocp.args.StandardSave(tree) for item, tree in checkpoint.trees.items()}
    if checkpoint.score is not None:
        items["metrics"] = ocp.args.JsonSave({"score": checkpoint.score})
    if checkpoint.unlogged:
        items["unlogged"] = ocp.args.JsonSave({"rows": checkpoint.unlogged})
    with _scratch(workdir) as scratch:
        draft = scratch / str(checkpoint.step)
        _checkpointer().save(draft, ocp.args.Composite(**items))
        (draft / _SUMS).write_bytes(b"\n".join([*_listing(draft), b""]))
        sync(*draft.rglob("*"), draft)  # Or a power cut could leave the name without the content.
        draft.rename(workdir.checkpoints / draft.name)
        sync(workdir.checkpoints)


@contextlib.contextmanager
def _scratch(workdir: Workdir) -> Iterator[Path]:
    """For checkpoints on their way in or out. What a killed process left there goes too."""
    shutil.rmtree(root := workdir.checkpoints / ".scratch", ignore_errors=True)
    root.mkdir(parents=True, exist_ok=True)  # NFS keeps a deleted file that someone has open.
    try:
        yield Path(tempfile.mkdtemp(dir=root))
    finally:
        shutil.rmtree(root, ignore_errors=True)


def prune(workdir: Workdir, train: ConfigDict) -> None:
    """Keep the recent, the periodic and the best."""
    steps = saved_steps(workdir)
    kept = {*steps[-train.keep :], *_by_score(workdir, steps)[:1]}
    with _scratch(workdir) as scratch:
        for step in steps:
            if step not in kept and not (train.keep_every and step % train.keep_every == 0):
                (workdir.checkpoints / str(step)).rename(scratch / str(step))


def set_aside(workdir: Workdir, after: int) -> None:
    """Move the checkpoints past a step, which are damaged, out of the way of their replacements."""
    for step in saved_steps(workdir):
        if step > after:
            names = itertools.chain([f"{step}"], (f"{step}.{n}" for n in itertools.count(2)))
            place = next(p for p in map(workdir.damaged.joinpath, names) if not p.exists())
            workdir.damaged.mkdir(exist_ok=True)
            (workdir.checkpoints / str(step)).rename(place)
            log.warning("The damaged checkpoint is kept in %s.", place)


def saved_steps(workdir: Workdir) -> list[int]:
    names = os.listdir(workdir.checkpoints) if workdir.checkpoints.exists() else ()
    return sorted(int(name) for name in names if name.isdecimal())


def latest_step(workdir: Workdir) -> int:
    return max(saved_steps(workdir), default=0)


def _by_score(workdir: Workdir, steps: list[int]) -> list[int]:
    """Those that have one, best first. Of equal ones, the later."""
    scores = {}
    for step in steps:
        with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            text = (workdir.checkpoints / f"{step}/metrics/metrics").read_bytes()
            scores[step] = float(json.loads(text)["score"])
    return sorted(scores, key=lambda step: (scores[step], step), reverse=True)


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[ocp.Checkpointer]:
    try:
        yield _checkpointer()
    except (UserError, MemoryError, PermissionError):
        raise
    except Exception as error:  # Orbax reports a damaged file as a bare Exception.
        raise DamagedError(folder, f"reading it raised {type(error).__name__}") from error


def _restore(reader: ocp.Checkpointer, folder: Path, like: Mapping[str, Any]) -> dict[str, Any]:
    targets = jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), dict(like))
    items: Any = {item: ocp.args.StandardRestore(target) for item, target in targets.items()}
    return dict(reader.restore(folder, ocp.args.Composite(**items)).items())


def _stored(folder: Path, *items: str) -> dict[str, Any]:
    """Trees as the checkpoint describes them, in dictionaries and lists."""
    with _reading(folder) as reader:
        described = reader.metadata(folder).item_metadata
        return _restore(reader, folder, {item: described[item].tree for item in items})


def _verify(folder: Path) -> None:
    """Orbax checks no array's bytes. What the sums do not cover can only be read through."""
    sums = folder / _SUMS
    with _reading(folder) as reader:
        listed = set(sums.read_bytes().splitlines() if sums.exists() else ())
        found = set(_listing(folder))
        if lost := sorted(listed - found):
            name = lost[0].partition(b"  ")[2].decode(errors="replace") or _SUMS
            raise DamagedError(folder, f"{name} is missing or changed")
        if not listed or found - listed:
            saved = reader.metadata(folder).item_handlers or ()
            _stored(folder, "variables", "optimizer", *{"average"}.intersection(saved))


def first_whole(workdir: Workdir, steps: list[int]) -> int:
    """The first of them that is not damaged."""
    faults = []
    for step in steps:
        try:
            _verify(workdir.checkpoints / str(step))
        except DamagedError as error:
            faults.append(str(error))
            continue
        for fault in faults:
            log.warning("%s Falling back to step %d.", fault, step)
        return step
    others = [str(step) for step in saved_steps(workdir) if step not in steps]
    mend = "Restore it from a copy, or start again in another --workdir."
    mend = f"Choose another with --checkpoint: {first_few(others, 20)}." if others else mend
    raise UserError("\n".join([*faults[:3], mend]))


def resumable_step(workdir: Workdir) -> int:
    """That of the latest whole checkpoint; or 0, if there is no checkpoint at all."""
    return first_whole(workdir, steps[::-1]) if (steps := saved_steps(workdir)) else 0


def read(workdir: Workdir, step: int, like: Mapping[str, Any]) -> Checkpoint:
    """One that has been verified, in the structure of the trees `like`."""
    folder = workdir.checkpoints / str(step)
    with _reading(folder) as reader:
        described = reader.metadata(folder).item_metadata
        for item, tree in like.items():  # Orbax compares no shapes for NumPy's arrays.
            theirs = jax.tree.leaves(described[item].tree)
            if sorted(x.shape for x in theirs) != sorted(x.shape for x in jax.tree.leaves(tree)):
                raise UserError(
                    f"{folder} holds the {item} of another network than the config now builds.\n"
                    "Has the code changed? For a new run, choose another --workdir; "
                    f"--config.init.checkpoint={workdir.path} starts it from the weights that fit."
                )
        rows = folder / "unlogged/unlogged"
        unlogged = json.loads(rows.read_bytes())["rows"] if rows.exists() else []
        return Checkpoint(step, _restore(reader, folder, like), unlogged)


def read_variables(
    workdir: Workdir, checkpoint: int | str, averaged: bool
) -> tuple[int, Variables]:
    """The step that `best`, `latest` or a number stands for, and its variables for inference."""
    if not (steps := saved_steps(workdir)):
        raise UserError(f"{workdir.path} has no checkpoint yet. Train it first.")
    ranked = [*dict.fromkeys(_by_score(workdir, steps) + steps[::-1])]
    choices = {"best": ranked, "latest": steps[::-1]} | {str(step): [step] for step in steps}
    if str(checkpoint) not in choices:
        raise UserError(
            f"{workdir.path} has no checkpoint '{checkpoint}'. Choose from: {', '.join(choices)}."
        )
    step = first_whole(workdir, choices[str(checkpoint)])
    item, folder = "average" if averaged else "variables", workdir.checkpoints / str(step)
    if not (folder / item).exists():
        raise UserError(f"train.ema: {workdir.path} was trained without a moving average.")
    return step, _stored(folder, item)[item]
