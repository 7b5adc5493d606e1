"""A long run, with its evaluations and saves: how its memory grows, and what saving costs it.

python -m experiments.benchmarks.endurance
"""

import argparse
import contextlib
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import psutil

import jaxdet
from jaxdet import devices
from jaxdet.training import loop
from jaxdet.training.saving import Saver
from jaxdet.training.tally import Tally

WINDOW = 100  # Steps, by the end of which a save in the background is long over.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="ssd")
    parser.add_argument("--steps", type=int, default=20_000)
    flags, process, add = parser.parse_args(), psutil.Process(), Tally.add
    marks, spent = list[tuple[float, int, int]](), dict(scoring=0.0, saving=0.0)

    def marked(tally: Tally, metrics: Any) -> None:
        add(tally, metrics)
        now, held = time.perf_counter() - spent["scoring"], process.memory_info()
        marks.append((now, held.rss, held.rss - held.shared))

    def timed(owner: Any, name: str, kind: str) -> contextlib.AbstractContextManager:
        function: Callable[..., Any] = getattr(owner, name)

        def run(*arguments: Any) -> Any:
            began, result = time.perf_counter(), function(*arguments)
            spent[kind] += time.perf_counter() - began
            return result

        return mock.patch.object(owner, name, run)

    with (
        tempfile.TemporaryDirectory() as workdir,
        mock.patch.object(Tally, "add", marked),
        timed(loop, "score_split", "scoring"),
        timed(devices, "on_host", "saving"),
        timed(Saver, "save", "saving"),
    ):
        config = jaxdet.train(flags.config, workdir, overrides={"train.steps": flags.steps}).config

    times, *memories = np.array(marks).T
    period, total = config.train.checkpoint_every, times[-1] - times[0]
    warm = config.eval.every + WINDOW  # Everything has been compiled, and run once.
    # Each save's window is set against the mean of the windows before and after it.
    starts = np.arange(period, flags.steps - 2 * WINDOW, period) - 5
    before, during, after = np.diff(times[starts + WINDOW * np.arange(-1, 3)[:, None]], axis=0)
    lost = during - (before + after) / 2
    print(f"{flags.steps} steps in {total:.0f} s, and {spent['scoring']:.0f} s of scoring.")
    # The system may drop pages of libraries, which would hide a leak in the first figure.
    for kind, memory in zip(("Resident memory", "Without mapped files"), memories, strict=True):
        growth = memory[warm:] / memory[warm] - 1
        print(
            f"{kind}: {memory[warm] / 2**20:.0f} MiB at step {warm}, {growth[-1]:+.1%} at the end, "
            f"{growth.max():+.1%} at most."
        )
    print(f"The loop waits for saves {spent['saving'] / total:.2%} of the time.")
    print(
        f"With the work in the background, {len(lost)} saves cost {1000 * lost.mean():.0f} ms each "
        f"(standard error {1000 * lost.std() / len(lost) ** 0.5:.0f}): {lost.sum() / total:.2%}."
    )


if __name__ == "__main__":
    main()
