"""The folder of a run: its config, its format version, and the guard on resuming."""

import contextlib
import json
import logging
import os
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
from flax import traverse_util
from ml_collections import ConfigDict

from jaxdet.config import as_plain, complete
from jaxdet.errors import UserError
from jaxdet.parts import watch_imports

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

# Fields that may change in the middle of a run.
_HARMLESS = (
    *("train.steps", "train.epochs", "train.min_steps"),
    *("train.patience", "train.min_gain", "train.histograms_every", "train.profile"),
    *("train.log_every", "train.checkpoint_every", "train.keep"),
    # The fingerprint and the class names tell whether these still lead to the same data.
    *("data.path", "data.files", "data.join", "data.format", "data.image_root", "data.label_map"),
    *("data.workers", "data.cache_mb", "data.skip_missing"),
    *("data.max_boxes", "data.max_classes", "data.max_megapixels", "data.max_file_mb"),
    *("model.nms.max_detections", "eval.max_detections"),
    *("eval.every", "eval.batch_size", "eval.drawn", "eval.threshold", "model.style.remat"),
    *("init.backbone", "init.checkpoint", "init.names", "init.classes", "init.parts"),
    *("eval.train_sample", "eval.drawn_boxes", "eval.beside_truth"),
)
_FOLLOWING = ("data.class_ids", "data.max_objects")  # They follow the labels, which may be edited.


class Workdir:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(Path(path).expanduser()))  # Orbax takes no relative path.
        self.config = self.path / "config.json"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.tensorboard = self.path / "tensorboard"
        self.sweep = self.path / "sweep.json"  # In place of those four, in the folder of a sweep.

    def read_config(self) -> dict[str, Any]:
        """The stored fields, as plain data: nothing that they name is imported."""
        if self.sweep.exists():
            raise UserError(
                f"--workdir: {self.path} holds a sweep. Give the folder of one of its trials; "
                "results.csv ranks them."
            )
        if not self.config.is_file():
            state = "has no config.json" if self.path.is_dir() else "is not a folder"
            raise UserError(f"--workdir: {self.path} {state}. Give the folder of a training run.")
        try:
            fields = json.loads(self.config.read_bytes())
        except (ValueError, RecursionError) as error:
            raise UserError(f"{self.config} is damaged: {error}.") from error
        version = fields.pop("format_version", None) if isinstance(fields, dict) else None
        if not isinstance(version, int):
            raise UserError(f"--workdir: {self.config} is not jaxdet's. Choose another folder.")
        if version > FORMAT_VERSION:
            raise UserError(
                f"{self.path} has workdir format {version}, and this jaxdet reads up to "
                f"{FORMAT_VERSION}. Upgrade jaxdet."
            )
        return as_plain(fields)

    def check_usable(self) -> None:
        """Refuse a place where training would write over something that is not a run's."""
        if self.config.exists() or self.sweep.exists():
            self.read_config()
        elif self.path.exists() and not self.path.is_dir():
            raise UserError(f"--workdir: {self.path} is a file. Give a folder.")
        elif taken := [
            p.name for p in (self.metrics, self.checkpoints, self.tensorboard) if p.exists()
        ]:
            raise UserError(
                f"--workdir: {self.path} is not a jaxdet run, yet holds {taken[0]}. "
                "Choose another folder."
            )

    def check_resumable(self, config: ConfigDict) -> None:
        """Say what has changed since the run began, and refuse what would make it another run."""
        stored: Any = self.read_config()
        with watch_imports() as named:
            complete(config)
        # Fields newer than the run take their defaults. Code that only the old config names is
        # not imported; that difference then shows below.
        with watch_imports(allowed=named), contextlib.suppress(UserError):
            stored = complete(stored)
        old, new = (traverse_util.flatten_dict(as_plain(c), sep=".") for c in (stored, config))
        changes = {
            field: _change(field, old.get(field), new.get(field))
            for field in {**old, **new}
            if old.get(field) != new.get(field) and field not in _FOLLOWING
        }
        if "data.fingerprint" in changes:
            changes["data.fingerprint"] = "the images to train on, or to score, are not the same"
        if harmful := [text for field, text in changes.items() if field not in _HARMLESS]:
            listing = "".join(f"  {text}\n" for text in harmful[:4])
            raise UserError(
                f"{self.path} holds a run with another config:\n{listing}"
                "To resume, set those back. For a new run, choose another --workdir; "
                f"--config.init.checkpoint={self.path} starts it from these weights."
            )
        for text in changes.values():
            log.info("%s.", text)

    def write_config(self, config: ConfigDict) -> None:
        fields = {"format_version": FORMAT_VERSION, **as_plain(config)}
        replace_file(self.config, json.dumps(fields, indent=2) + "\n")

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Create the folder, and keep other training processes out of it."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"Another process is training in {self.path}.") from None
        with lock:
            yield


def _change(field: str, old: Any, new: Any) -> str:
    """Of a list of parts, such as layers, only the first setting that differs."""
    if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
        index, (a, b) = next(p for p in enumerate(zip(old, new, strict=True)) if p[1][0] != p[1][1])
        if isinstance(a, dict) and isinstance(b, dict):
            key = next(key for key in a | b if a.get(key) != b.get(key))
            return _change(f"{field}.{index}.{key}", a.get(key), b.get(key))
    was, now = (textwrap.shorten(repr(value), 200) for value in (old, new))
    return f"{field} was {was} and is now {now}"


def replace_file(path: Path, text: str) -> None:
    """Write all of the text or, if the process dies, none of it."""
    draft = path.with_name(f".{path.name}.tmp")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)
