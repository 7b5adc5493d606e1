"""How a peer answers `peer.Peer`. Runs in the peer's environment."""

import json
import sys
import time
from collections.abc import Callable, Mapping


def serve(version: str, jobs: Mapping[str, Callable]) -> None:
    """Reads the name of a job per line, and answers in a line of JSON."""
    print(json.dumps(version), flush=True)
    for line in sys.stdin:
        start = time.perf_counter()
        result = jobs[line.strip()]()  # Its result is on the host, so the device has finished.
        print(json.dumps([time.perf_counter() - start, result]), flush=True)
