"""One side of a race, in a process of its own and in either environment.

    python -m experiments.benchmarks.serving MODULE FUNCTION ARGUMENTS_AS_JSON

The function makes a job: a callable that returns plain data, so that the device has finished. For
each line of input the job runs, and the answer is a line of JSON. A short job runs again and again
for a tenth of a second, and the median counts: its first call finds the cores asleep.
"""

import importlib
import json
import os
import re
import statistics
import sys
import time
from pathlib import Path


def resident(field: str, process: int | str = "self") -> int:
    """Bytes, or 0 once it has ended. `getrusage` would count its parent's peak as its own."""
    found = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    return 1024 * int(found[1]) if found else 0


def main(module_name: str, function: str, arguments: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Some libraries print.
    module = importlib.import_module(module_name)
    imported = resident("VmRSS")
    job = getattr(module, function)(**json.loads(arguments))
    for _ in sys.stdin:
        times = list[float]()
        while sum(times) < 0.1:
            start = time.perf_counter()
            result = job()
            times.append(time.perf_counter() - start)
        seconds = statistics.median(times)
        on_device = module.device_peak() if hasattr(module, "device_peak") else None
        memory = on_device or resident("VmHWM") - imported
        answer = dict(seconds=seconds, result=result, memory=memory, version=module.VERSION)
        print(json.dumps(answer, default=lambda x: x.tolist()), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
