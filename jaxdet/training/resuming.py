"""The guard on resuming: what has changed since a run began, and whether it is still that run."""

import contextlib
import logging
import textwrap
from collections.abc import Sequence
from typing import Any

from flax import traverse_util
from ml_collections import ConfigDict

from jaxdet.config import as_plain, complete
from jaxdet.errors import UserError, first_few
from jaxdet.training import provenance
from jaxdet.training.journal import last_step
from jaxdet.training.workdir import Workdir
from jaxdet.user_code import watch_imports

log = logging.getLogger(__name__)

# Fields that may differ from one machine to the next. The fingerprints and the class names tell
# whether the paths still lead to the same data.
LOCAL = (
    *("data.path", "data.files", "data.join", "data.format", "data.image_root", "data.label_map"),
    *("data.workers", "data.timeout", "data.cache_mb"),
    *("init.backbone", "init.checkpoint", "init.names"),
)
# And all those that may change in the middle of a run.
_HARMLESS = (
    *LOCAL,
    *("train.steps", "train.epochs", "train.min_steps", "train.patience", "train.min_gain"),
    *("train.log_every", "train.histograms_every", "train.profile"),
    *("train.checkpoint_every", "train.keep"),
    *("train.fsdp", "train.deterministic", "model.style.remat"),
    *("data.skip_missing", "data.allow_edits"),
    *("data.max_boxes", "data.max_classes", "data.max_megapixels", "data.max_file_mb"),
    *("model.nms.max_detections", "eval.max_detections"),
    *("eval.every", "eval.batch_size", "eval.drawn", "eval.threshold"),
    *("eval.train_sample", "eval.drawn_boxes", "eval.beside_truth"),
    *("init.classes", "init.parts"),
)
_FOLLOWING = ("data.class_ids", "data.max_objects")  # They follow the labels.


def check(
    workdir: Workdir, config: ConfigDict, fingerprints: provenance.Fingerprints, done: int
) -> None:
    """Say what has changed, and refuse what would make it another run."""
    old = _stored_fields(workdir, config)
    new = traverse_util.flatten_dict(as_plain(config), sep=".")
    changes = {
        field: _change(field, old.get(field), new.get(field))
        for field in {**old, **new}
        if old.get(field) != new.get(field) and field not in _FOLLOWING
    }
    edits = provenance.data_changes(workdir, fingerprints)
    kept, wanted = old.get("train.keep_every", 0), config.train.keep_every
    spares_all = wanted and kept % wanted == 0  # Any other period would delete permanent ones.
    harmless = (*_HARMLESS, "train.keep_every") if spares_all else _HARMLESS
    harmful = [text for field, text in changes.items() if field not in harmless]
    if harmful or (edits and not config.data.allow_edits):
        raise _refusal(workdir, harmful, edits)
    for edit in edits:
        log.warning("The data has changed: %s.", edit)
    for text in changes.values():
        log.info("%s.", text)
    if "train.steps" in changes and done < config.train.steps:
        how = "stretched" if new["train.steps"] > old["train.steps"] else "shortened"
        schedule = f"the schedule, {how} to {config.train.steps} steps"
        if config.optimizer.schedule in ("darknet", "tfod"):
            schedule += " but for the boundaries that it states in steps"
        log.info("The run goes on from step %d along %s.", done, schedule)


def _stored_fields(workdir: Workdir, config: ConfigDict) -> dict[str, Any]:
    """By path. Fields that are newer than the run take their defaults."""
    stored: Any = workdir.read_config()
    with watch_imports() as named:
        complete(config)
    # Code that only the old config names is not imported. It then shows as a difference.
    with watch_imports(allowed=named), contextlib.suppress(UserError):
        stored = complete(stored)
    return traverse_util.flatten_dict(as_plain(stored), sep=".")


def _refusal(workdir: Workdir, harmful: list[str], edits: list[str]) -> UserError:
    lines = [f"{workdir.path} holds a run with another config or other data:"]
    lines += [f"  {text}" for text in (*harmful[:8], *edits)]
    if len(harmful) > 8:
        lines.append(f"  and {len(harmful) - 8} more")
    lines.append(
        "To resume, set those back. For a new run, choose another --workdir; "
        f"--config.init.checkpoint={workdir.path} starts it from these weights."
    )
    if not harmful:
        lines.append("To go on with the edited data, add --config.data.allow_edits.")
    return UserError("\n".join(lines))


def check_restart(workdir: Workdir) -> None:
    """Of a workdir with no checkpoint, whose metrics a new start would replace."""
    if not (last := last_step(workdir)):
        return
    if not workdir.checkpoints.exists():  # Training makes that folder before its first step.
        raise UserError(
            f"{workdir.path} has metrics up to step {last}, but its checkpoints are gone.\n"
            "Choose another --workdir or, to start again in this one, delete its metrics.jsonl."
        )
    log.warning("The run there reached step %d, but has no checkpoint. Starting again.", last)


def _change(field: str, old: Any, new: Any) -> str:
    """Of a list of parts, such as layers, only the first setting that differs."""
    if field == "data.fingerprint":
        return "the images to train on, or to score, are not the same"
    if field == "data.class_names":
        return _class_change(old or (), new)
    if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
        index = next(index for index in range(len(old)) if old[index] != new[index])
        a, b = old[index], new[index]
        if isinstance(a, dict) and isinstance(b, dict):
            key = next(key for key in a | b if a.get(key) != b.get(key))
            return _change(f"{field}.{index}.{key}", a.get(key), b.get(key))
    was, now = (textwrap.shorten(repr(value), 200) for value in (old, new))
    return f"{field} was {was} and is now {now}"


def _class_change(old: Sequence[str], new: Sequence[str]) -> str:
    before, now, told = set(old), set(new), []
    if gained := [name for name in new if name not in before]:
        told.append(f"has gained {first_few(gained)}")
    if lost := [name for name in old if name not in now]:
        told.append(f"has lost {first_few(lost)}")
    return f"the class list {' and '.join(told) or 'is in another order'}"
