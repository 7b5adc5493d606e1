"""The folder of a sweep: `sweep.json`, and a workdir for each trial."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import filelock
import msgspec

from jaxdet.config import as_plain
from jaxdet.errors import UserError
from jaxdet.sweeps.trials import Trial
from jaxdet.training import checkpoints, stopping
from jaxdet.training.durable import replace_file
from jaxdet.training.journal import read_rows
from jaxdet.training.workdir import Workdir

FORMAT_VERSION = 1
_ENDED = "ended.json"  # In the folder of a trial that was pruned or diverged.

Status = Literal["finished", "stopped early", "pruned", "diverged", "unfinished"]


class _Entry(msgspec.Struct):
    name: str
    overrides: dict[str, Any]
    number: int | None  # What `--trial` knows it by. None: `sweep()` no longer has it.


class _Manifest(msgspec.Struct):
    format_version: int
    trials: list[_Entry] = []


class _Ending(msgspec.Struct):
    status: Literal["pruned", "diverged"]
    reason: str


class Outcome(NamedTuple):
    trial: Trial
    status: Status
    history: stopping.History
    step: int | None = None  # That of the checkpoint which `best` names, once the trial has ended.
    reason: str = ""
    length: int = 0  # Its `train.steps`.

    @property
    def score(self) -> float:
        """That of `step`, or 0 without one."""
        return self.history[self.step] if self.step else 0.0


class SweepFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._own = Workdir(path)
        self.path = self._own.path
        self.table, self.plot = self.path / "results.csv", self.path / "results.png"

    def exists(self) -> bool:
        return self._own.sweep.exists()

    def check_usable(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"--workdir: {self.path} is a file. Give a folder.")
        taken = [p.name for p in (self._own.config, self.table, self.plot) if p.exists()]
        if taken and not self.exists():
            raise UserError(
                f"--workdir: {self.path} is not a sweep, yet holds {taken[0]}. "
                "Choose another folder."
            )

    def workdir(self, trial: Trial) -> Workdir:
        return Workdir(self.path / trial.name)

    def _entries(self) -> list[tuple[int | None, Trial]]:
        if not self.exists():
            return []
        try:
            manifest = msgspec.json.decode(self._own.sweep.read_bytes(), type=_Manifest)
        except (msgspec.DecodeError, RecursionError) as error:
            raise UserError(
                f"{self._own.sweep} is damaged, or is not jaxdet's: {error}."
            ) from error
        if manifest.format_version > FORMAT_VERSION:
            raise UserError(
                f"{self.path} has sweep format {manifest.format_version}, and this jaxdet reads up "
                f"to {FORMAT_VERSION}. Upgrade jaxdet."
            )
        return [(e.number, Trial(e.name, as_plain(e.overrides))) for e in manifest.trials]

    def known(self) -> list[Trial]:
        """Every trial that it has ever had."""
        return [trial for _, trial in self._entries()]

    def trials(self) -> dict[int, Trial]:
        return dict(sorted((k, trial) for k, trial in self._entries() if k is not None))

    def record(self, trials: Mapping[int, Trial]) -> None:
        """While `locked`."""
        names = {trial.name for trial in trials.values()}
        former = [(None, trial) for trial in self.known() if trial.name not in names]
        entries = [_Entry(*trial, number) for number, trial in (*trials.items(), *former)]
        content = msgspec.to_builtins(_Manifest(FORMAT_VERSION, entries))
        replace_file(self._own.sweep, json.dumps(content, indent=2) + "\n")

    def locked(self) -> filelock.BaseFileLock:
        """Held for a moment, by a process that writes what all of them share."""
        self.path.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(self.path / ".lock")

    @contextlib.contextmanager
    def claim(self, trial: Trial) -> Iterator[bool]:
        """False: another process has it. The claim of one that dies goes with it."""
        (self.path / trial.name).mkdir(exist_ok=True)
        lock = filelock.FileLock(self.path / trial.name / ".claim")
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(blocking=False)
        try:
            yield lock.is_locked
        finally:
            lock.release()

    def end(self, trial: Trial, status: Literal["pruned", "diverged"], reason: str) -> None:
        text = msgspec.json.encode(_Ending(status, reason)).decode()
        replace_file(self.path / trial.name / _ENDED, text + "\n")

    def outcome(self, trial: Trial) -> Outcome:
        """From its files alone. Nothing that they name is imported."""
        run = self.workdir(trial)
        if not run.config.exists():
            return Outcome(trial, "unfinished", {})
        fields, step = run.read_config(), checkpoints.latest_step(run)
        history, steps = stopping.history(read_rows(run), fields, step), fields["train"]["steps"]
        if fields["eval"]["keep_best"]:  # As among checkpoints, the later of equal ones.
            best = max(reversed(history), key=history.__getitem__, default=None)
        else:
            best = max(history, default=None)
        if stopping.is_last(step, history, fields):
            status: Status = "stopped early" if step < steps else "finished"
            return Outcome(trial, status, history, best, length=steps)
        ended = run.path / _ENDED
        if not ended.exists():
            return Outcome(trial, "unfinished", history)
        ending = msgspec.json.decode(ended.read_bytes(), type=_Ending)
        best = best if ending.status == "pruned" else None
        return Outcome(trial, ending.status, history, best, ending.reason)

    def outcomes(self) -> list[Outcome]:
        return list(map(self.outcome, self.trials().values()))
