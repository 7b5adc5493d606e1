"""The folder of a run: its layout, its format version and its lock."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
from ml_collections import ConfigDict

from jaxdet.config import as_plain
from jaxdet.errors import UserError
from jaxdet.training.durable import replace_file

FORMAT_VERSION = 1


class Workdir:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(Path(path).expanduser()))  # Orbax takes no relative path.
        self.config = self.path / "config.json"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.tensorboard = self.path / "tensorboard"
        self.provenance = self.path / "provenance.jsonl"
        self.damaged = self.path / "damaged"
        self.sweep = self.path / "sweep.json"  # In place of all those, in the folder of a sweep.
        self._lock = self.path / ".lock"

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
        written = self.metrics, self.checkpoints, self.tensorboard, self.provenance
        if self.config.exists() or self.sweep.exists():
            self.read_config()
        elif self.path.exists() and not self.path.is_dir():
            raise UserError(f"--workdir: {self.path} is a file. Give a folder.")
        elif taken := [path.name for path in written if path.exists()]:
            raise UserError(
                f"--workdir: {self.path} is not a jaxdet run, yet holds {taken[0]}. "
                "Choose another folder."
            )

    def check_free(self) -> None:
        """Refuse a second process at once, and not after it has read all the data."""
        if self._lock.exists():
            with self.claim():
                pass

    def write_config(self, config: ConfigDict) -> None:
        fields = {"format_version": FORMAT_VERSION, **as_plain(config)}
        replace_file(self.config, json.dumps(fields, indent=2) + "\n")

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Create the folder, and keep other training processes out of it."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self._lock).acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"Another process is training in {self.path}.") from None
        with lock:
            yield
