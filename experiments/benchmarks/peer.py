"""Taking turns with a peer that runs in its own environment, so that a busy machine slows both."""

import contextlib
import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxdet.runtime import keeps_freed_memory

# The allocator settings of `tune_process`, which the peer gets too.
_MALLOC = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**62)}


class Peer:
    """It first says its version. Then, for the name of a job, it answers seconds and a result."""

    def __init__(self, process: subprocess.Popen) -> None:
        assert process.stdin
        assert process.stdout
        self._jobs, self._answers = process.stdin, process.stdout
        if not (version := self._answers.readline()):
            raise SystemExit(
                "--peer_python needs experiments/benchmarks/requirements.txt installed"
            )
        self.version = json.loads(version)

    def compare(
        self, job: str, ours: Callable[[], Any], check: Callable[[Any, Any], Any], rounds: int
    ) -> tuple[float, float, str]:
        """Our median seconds, the peer's, and the ratio of speeds with its quartiles."""
        seconds = []
        for _ in range(2 + rounds):  # The first two compile and warm up.
            begin = time.perf_counter()
            result = ours()
            elapsed = time.perf_counter() - begin
            print(job, file=self._jobs, flush=True)
            their_time, their_result = json.loads(self._answers.readline())
            check(result, their_result)
            seconds.append((elapsed, their_time))
            time.sleep(0.05)  # PyTorch's threads spin for a while after their work.
        timed = np.array(seconds[2:])
        low, ratio, high = np.percentile(timed[:, 1] / timed[:, 0], [25, 50, 75])
        mine, theirs = np.median(timed, 0)
        return mine, theirs, f"{ratio:.2f} ({low:.2f} to {high:.2f})"


@contextlib.contextmanager
def started(python: str, script: str, *arguments: Any) -> Iterator[Peer]:
    command, pipe = [python, Path(__file__).with_name(script), *arguments], subprocess.PIPE
    environment = os.environ | (_MALLOC if keeps_freed_memory() else {})
    with subprocess.Popen(
        [*map(str, command)], stdin=pipe, stdout=pipe, text=True, env=environment
    ) as process:
        yield Peer(process)
