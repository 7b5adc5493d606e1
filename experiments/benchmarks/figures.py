"""Measurements that have no peer: the time to start, and where the training loop's time goes."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from experiments.benchmarks import learning
from experiments.benchmarks.races import ours
from experiments.benchmarks.racing import ROOT, result_of


class Figure(NamedTuple):
    group: str
    title: str
    value: float
    unit: str
    limit: float | None = None  # The target, on two cores.


def start_up(scratch: Path) -> Iterator[Figure]:
    """Medians of five. The default's first start also draws its data."""

    def helping() -> float:
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "main.py", "--help"], cwd=ROOT, capture_output=True, check=True
        )
        return time.perf_counter() - start

    def first_step(number: int) -> float:
        workdir, cache = scratch / f"start{number}", str(scratch / "start_cache")
        command = learning.train_command(workdir, {"train.log_every": 1})
        return learning.until(bool, command, workdir, JAXDET_CACHE=cache).seconds

    yield Figure("start", "`--help`", statistics.median(helping() for _ in range(5)), "s", 1)
    cold, *warm = map(first_step, range(6))
    yield Figure("start", "The default's first step, from an empty cache", cold, "s")
    title = "The default's first step, from a warm cache"
    yield Figure("start", title, statistics.median(warm), "s", 8)


def loop_shares(scratch: Path, limit: float | None) -> Iterator[Figure]:
    folder = scratch / "loop_photographs"
    result_of(ours("loading.photographs", folder=folder, count=128, size=(480, 640)))
    on_jpegs = {"data.path": str(folder), "data.cache_mb": 0, "init.backbone": ""}
    cases: list[tuple[str, str, int, dict[str, Any]]] = [
        ("The default", "ssd", 450, {}),
        (
            "MobileNetV2 SSD on uncached JPEGs",
            "ssd:ssdlite",
            60,
            on_jpegs | {"train.batch_size": 8},
        ),
    ]
    for title, config, steps, fields in cases:
        shares = result_of(ours("loop.shares", config=config, steps=steps, fields=fields))
        yield Figure(
            "loop", f"{title}: the loop outside the step", 100 * shares["outside"], "%", limit
        )
        yield Figure("loop", f"{title}: waiting for input", 100 * shares["waiting"], "%")
