"""How the training loop spends its time, between two evaluations."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax

import jaxdet
from jaxdet.training import feeding, loop, programs
from jaxdet.training.step import make_step

VERSION = "jaxdet"
_WARM = 30  # Steps.


def shares(config: str, steps: int, fields: dict[str, Any]) -> Callable[[], dict[str, float]]:
    """Of a real run: the share outside the step, and that for which it waits for a batch.

    Each step is awaited here, so on a GPU, which works while the host goes on, both are bounds.
    """
    starts, ends, waits = list[float](), list[float](), list[float]()

    def timed_step(*arguments: Any) -> Any:
        step = make_step(*arguments)

        def run(state: Any, batch: Any) -> Any:
            starts.append(time.perf_counter())
            results = step(state, batch)
            jax.block_until_ready(results[1])
            ends.append(time.perf_counter())
            return results

        run.trace = step.trace  # type: ignore[attr-defined]
        return run

    def timed_batches(batches: Iterator) -> Iterator:
        while True:
            start, batch = time.perf_counter(), next(batches)
            waits.append(time.perf_counter() - start)
            yield batch

    @contextlib.contextmanager
    def fed(*arguments: Any) -> Iterator[Iterator]:
        with feeding.fed(*arguments) as batches:
            yield timed_batches(batches)

    def measure() -> dict[str, float]:
        with (
            tempfile.TemporaryDirectory() as workdir,
            mock.patch.object(programs, "make_step", timed_step),
            mock.patch.object(loop, "fed", fed),
        ):
            jaxdet.train(config, workdir, overrides=fields | {"train.steps": steps})
        counted = slice(_WARM, steps - 1)  # The last step is followed by scoring.
        whole = ends[steps - 2] - ends[_WARM - 1]
        inside = sum(ends[counted]) - sum(starts[counted])
        return dict(outside=1 - inside / whole, waiting=sum(waits[counted]) / whole)

    return measure
