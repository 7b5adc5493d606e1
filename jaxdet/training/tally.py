"""The metrics of the steps since the last line of `metrics.jsonl`, and the guard on divergence."""

import math
import statistics
from collections.abc import Callable

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from jaxdet import devices
from jaxdet.errors import DivergedError, first_few
from jaxdet.structs import Scalars
from jaxdet.training.checkpoints import Checkpoint, Rows
from jaxdet.training.step import TrainState

_QUEUED = 2  # Steps. They keep a device busy; more would only make a signal wait.


class Tally:
    """Nothing passes it that is not finite.

    Args:
        step: The steps taken so far,
        rows: and the metrics of those that no line covers yet.
        running: Darknet's moving average of the loss, as of the last line.
        images: Names those of a step, which is counted from 1.
    """

    def __init__(
        self, step: int, rows: Rows, running: float | None, images: Callable[[int], list[str]]
    ) -> None:
        self._step, self._rows, self._running, self._images = step, rows, running, images
        self._unread: list[Scalars] = []

    def add(self, metrics: Scalars) -> None:
        self._step += 1
        self._unread.append(metrics)
        if len(self._unread) <= _QUEUED:
            return
        if devices.is_host():
            # Reading costs nothing there. Kept, these tiny buffers would lie between the steps'
            # large ones, which glibc could then neither merge nor use again.
            self._read(leaving=_QUEUED)
        else:
            self._unread[-1 - _QUEUED]["loss"].block_until_ready()

    def line(self) -> dict[str, float]:
        """The means since the line before."""
        rows, self._rows = self._read(), []
        for loss in (row["loss"] for row in rows):
            self._running = loss if self._running is None else 0.9 * self._running + 0.1 * loss
        means = {name: statistics.fmean(row[name] for row in rows) for name in sorted(rows[-1])}
        return means | {
            "learning_rate": rows[-1]["learning_rate"],
            "running_loss": self._running or 0.0,
        }

    def checkpoint(self, state: TrainState) -> Checkpoint:
        """Of the state after the last step. It is a copy, which later steps leave as it is."""
        rows, trees = list(self._read()), devices.on_host(state.trees())
        learnt = {name: trees["variables"].get(name, {}) for name in ("params", "batch_stats")}
        arrays = flatten_dict(learnt, sep="/")
        self._stop_for([name for name, x in arrays.items() if not np.isfinite(x).all()], self._step)
        return Checkpoint(self._step, trees, rows)

    def _read(self, leaving: int = 0) -> Rows:
        count, first = len(self._unread) - leaving, self._step - len(self._unread) + 1
        unread = self._unread[:count]
        unread = unread if devices.is_host() else jax.device_get(unread)  # All in one wait.
        new = [{name: float(np.asarray(x)) for name, x in row.items()} for row in unread]
        for step, row in enumerate(new, first):
            broken = [name for name, value in row.items() if not math.isfinite(value)]
            self._stop_for(sorted(broken, key=lambda name: not name.startswith("loss/")), step)
        self._rows += new
        del self._unread[:count]
        return self._rows

    def _stop_for(self, broken: list[str], step: int) -> None:
        if broken:
            raise DivergedError(
                f"Training diverged at step {step}: {first_few(broken, 8)} not finite.\n"
                f"Its images: {first_few(self._images(step), 256)}.\n"
                "That state is not saved. If the labels of these images are sound, lower "
                "optimizer.learning_rate or lengthen the warm-up, in a new --workdir."
            )
