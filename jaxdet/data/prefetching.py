"""Making batches ahead on threads. OpenCV does its work outside the interpreter's lock.

Grain's own prefetching waits for ever on a thread that is stuck, and so does the interpreter's
exit. These threads are daemons, and the wait has an end.
"""

import collections
import contextlib
import itertools
import math
import os
import time
from collections.abc import Callable, Iterator
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any

import grain
from ml_collections import ConfigDict

from jaxdet.errors import UserError, blaming

_POLL, _GRACE = 0.1, 5.0  # Seconds.


@contextlib.contextmanager
def prefetched(
    batches: grain.MapDataset, data: ConfigDict, check: Callable[[], None] = lambda: None
) -> Iterator[Iterator[Any]]:
    """`check` is called before each batch and while one is awaited, and may raise."""
    threads = data.workers or min(16, max(1, (os.cpu_count() or 1) // 2))
    ahead, is_wanted = collections.deque[AsyncResult](), True

    def make(index: int) -> Any:
        with blaming("The loader failed"):
            return batches[index] if is_wanted else None

    def stream(pool: ThreadPool) -> Iterator[Any]:
        ordered = (pool.apply_async(make, (index,)) for index in range(len(batches)))
        ahead.extend(itertools.islice(ordered, 2 * threads))
        while ahead:
            batch = _awaited(ahead[0], data.timeout, check)
            ahead.popleft()
            ahead.extend(itertools.islice(ordered, 1))
            yield batch

    with ThreadPool(threads) as pool:
        try:
            yield stream(pool)
        finally:  # A thread that is inside OpenCV when the interpreter exits would abort it.
            is_wanted, deadline = False, time.monotonic() + _GRACE
            for result in ahead:
                result.wait(max(0, deadline - time.monotonic()))


def _awaited(result: AsyncResult, timeout: float, check: Callable[[], None]) -> Any:
    # Counted in polls, so that the time for which a job is suspended does not count.
    for _ in range(math.ceil(timeout / _POLL)):
        check()
        result.wait(_POLL)
        if result.ready():
            return result.get()
    raise UserError(
        f"The loader has made no batch for {timeout:g} seconds: a disk or an augmentation is stuck."
        "\nIf batches really take so long, raise data.timeout."
    )
