"""Progress on standard error: a bar in a terminal or a notebook, plain lines in a pipe."""

import datetime
import importlib.util
import sys
import time
from typing import Self

import rich.console
import rich.progress


class Progress:
    """Of `steps` units of work, each of `batch_size` images."""

    def __init__(
        self, start: int, steps: int, batch_size: int = 1, unit: str = "step", is_shown: bool = True
    ) -> None:
        self._steps, self._batch_size, self._unit = steps, batch_size, unit
        # A bar in a notebook is a widget. Without those, it gets a pipe's lines.
        jupyter = None if importlib.util.find_spec("ipywidgets") else False
        console = rich.console.Console(
            stderr=True,
            markup=False,
            highlight=False,
            emoji=False,
            force_jupyter=jupyter,
            quiet=not is_shown,
        )
        self._live = is_shown and (sys.stderr.isatty() or console.is_jupyter)
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=24),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            disable=not self._live,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("compiling", total=steps, completed=start)
        self._first: tuple[int, float] | None = None
        self._loss = ""

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bar.stop()

    def update(self, step: int, loss: float | None = None, *, line: bool = False) -> None:
        """Call after each step. A pipe gets a line with each new loss, and with `line`."""
        self._steps = max(self._steps, step)  # A video may hold more frames than it states.
        self._first = self._first or (step, time.monotonic())  # The first step compiles.
        self._loss = self._loss if loss is None else f"loss {loss:.3f}  "
        text = self._loss
        if step > self._first[0]:
            pace = (time.monotonic() - self._first[1]) / (step - self._first[0])
            left = datetime.timedelta(seconds=round(pace * (self._steps - step)))
            text += f"{self._batch_size / max(pace, 1e-9):.1f} images/s  {left} left"
        self._bar.update(self._task, total=self._steps, completed=step, description=text)
        if (line or loss is not None) and not self._live:
            self.say(f"{self._unit} {step}/{self._steps}  {text}".rstrip())

    def say(self, line: str) -> None:
        self._bar.console.print(line, soft_wrap=True)
