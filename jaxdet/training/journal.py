"""The record of a run: `metrics.jsonl` and TensorBoard."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxdet.training.workdir import Workdir, replace_file


def read_rows(workdir: Workdir) -> list[dict[str, float]]:
    """A line that a crash cut short is passed over."""
    text = workdir.metrics.read_text(encoding="utf-8") if workdir.metrics.exists() else ""
    return [json.loads(line) for line in text.splitlines(keepends=True) if line.endswith("}\n")]


def read_scores(workdir: Workdir, step: int, split: str) -> dict[str, float]:
    """What was recorded for a split at a step."""
    row, prefix = next((row for row in read_rows(workdir) if row["step"] == step), {}), f"{split}/"
    return {key.removeprefix(prefix): row[key] for key in row if key.startswith(prefix)}


def last_step(workdir: Workdir) -> int:
    return max((int(row["step"]) for row in read_rows(workdir)), default=0)


class Journal:
    """Holds each step once: it forgets whatever came after the step that a run resumes at."""

    def __init__(self, workdir: Workdir, start: int) -> None:
        self._workdir, self._start = workdir, start
        self._writers: dict[str, Any] = {}
        kept = [row for row in read_rows(workdir) if row["step"] <= start]
        replace_file(workdir.metrics, "".join(json.dumps(row) + "\n" for row in kept))

    def _writer(self, split: str) -> Any:
        from tensorboardX import SummaryWriter  # It imports PyTorch, where that is installed.

        if split not in self._writers:
            folder = str(self._workdir.tensorboard / split)
            self._writers[split] = SummaryWriter(folder, purge_step=self._start + 1)
        return self._writers[split]

    def scalars(self, step: int, by_split: Mapping[str, Mapping[str, float]]) -> None:
        row = {
            f"{split}/{name}": value
            for split, values in by_split.items()
            for name, value in values.items()
        }
        with self._workdir.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **row}) + "\n")
        for split, values in by_split.items():
            for name, value in values.items():
                self._writer(split).add_scalar(name, value, step)
            self._writer(split).flush()

    def pictures(self, step: int, split: str, images: Sequence[np.ndarray]) -> None:
        for i, image in enumerate(images):
            self._writer(split).add_image(f"detections/{i}", image, step, dataformats="HWC")

    def histograms(self, step: int, arrays: Mapping[str, np.ndarray]) -> None:
        for name, values in arrays.items():
            if np.isfinite(values).all():  # Else the step itself is about to say so.
                self._writer("train").add_histogram(name, values, step)

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()
