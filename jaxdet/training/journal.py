"""The record of a run: `metrics.jsonl` and TensorBoard."""

import json
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from jaxdet import hosts
from jaxdet.training.durable import append, read_lines, sync, write_lines
from jaxdet.training.events import Events
from jaxdet.training.workdir import Workdir

# TensorFlow's edges for a histogram: from 1e-12 to 1e20, each a tenth above the last.
_EDGES = 1e-12 * 1.1 ** np.arange(774)
_BINS = np.concatenate([-_EDGES[::-1], [0], _EDGES])


def read_rows(workdir: Workdir) -> list[dict[str, float]]:
    return read_lines(workdir.metrics)


def read_scores(workdir: Workdir, step: int, split: str) -> dict[str, float]:
    """What was recorded for a split at a step."""
    row = next((row for row in read_rows(workdir) if row["step"] == step), {})
    prefix = f"{split}/"
    return {key.removeprefix(prefix): row[key] for key in row if key.startswith(prefix)}


def last_step(workdir: Workdir) -> int:
    return max((int(row["step"]) for row in read_rows(workdir)), default=0)


class Journal:
    """Of the steps after `start`. All processes call its methods, and the main one writes."""

    def __init__(self, workdir: Workdir, start: int) -> None:
        self._workdir, self._start = workdir, start
        self._events = Events(workdir.tensorboard, start)

    def rewind(self, splits: Iterable[str]) -> None:
        """Forget whatever came after `start`, so that each step stands once. For the main one."""
        rows = read_rows(self._workdir) if self._start else []
        write_lines(self._workdir.metrics, [row for row in rows if row["step"] <= self._start])
        for split in splits:
            self._events.rewind(split)

    @hosts.main_only
    def scalars(
        self, step: int, by_split: Mapping[str, Mapping[str, float]], durable: bool = False
    ) -> None:
        """A line that a checkpoint goes with must be `durable`: best and patience rest on it."""
        row = {
            f"{split}/{name}": value
            for split, values in by_split.items()
            for name, value in values.items()
        }
        append(self._workdir.metrics, json.dumps({"step": step, **row}).encode() + b"\n")
        if durable:
            sync(self._workdir.metrics)
        for split, values in by_split.items():
            self._events.add(split, step, "scalar", values)

    @hosts.main_only
    def pictures(self, step: int, split: str, images: Sequence[np.ndarray]) -> None:
        named = {f"detections/{i}": image for i, image in enumerate(images)}
        self._events.add(split, step, "image", named, dataformats="HWC")

    @hosts.main_only
    def histograms(self, step: int, arrays: Mapping[str, np.ndarray]) -> None:
        # Of one that is not finite, the step itself is about to say so.
        finite = {name: values for name, values in arrays.items() if np.isfinite(values).all()}
        self._events.add("train", step, "histogram", finite, bins=_BINS)
