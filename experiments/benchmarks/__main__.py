"""Races jaxdet against its peers on the device at hand. docs/speed.md has the method.

python3 -m venv .venv-peer && .venv-peer/bin/pip install -r experiments/benchmarks/requirements.txt
python -m experiments.benchmarks --peer_python=.venv-peer/bin/python --data=path/to/data
"""

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from experiments.benchmarks import figures, learning, races, racing
from experiments.benchmarks.figures import Figure
from experiments.benchmarks.racing import Mismatch, Result
from experiments.benchmarks.report import Report, figure_row, race_row

GROUPS = [*races.GROUPS, "loop", "start", "learning"]
ON_A_GPU = [*races.ARCHITECTURES, "parts", "loop"]
NEEDS = {"darknet": "darknet/yolo-fastest", "learning": "bccd"}  # Within `--data`.


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m experiments.benchmarks",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--peer_python", default=sys.executable, help="that of the peers' environment")
    add("--data", type=Path, default="../shared/data", help="holds darknet/ and bccd/")
    add("--output", type=Path, default="runs/speed", help="for the table, the chart and the times")
    add("--only", nargs="+", choices=GROUPS, metavar="GROUP", help=f"of: {', '.join(GROUPS)}")
    add("--bfloat16", action="store_true", help="in that too, as always on a GPU")
    add("--seconds", type=float, help="of turns in each race; 8 on a CPU and 2 on a GPU")
    flags = parser.parse_args(argv)
    if not (found := shutil.which(flags.peer_python)):
        parser.error(f"--peer_python: there is no program {flags.peer_python}")
    flags.peer_python, flags.data = os.path.abspath(found), flags.data.absolute()
    for group in set(flags.only or ()) & set(NEEDS):
        if not (flags.data / NEEDS[group]).is_dir():
            parser.error(f"{group} needs {NEEDS[group]} in --data, which is {flags.data}")
    return flags


def measured(
    groups: list[str], setting: races.Setting, seconds: float, at_once: int
) -> Iterator[Result | Mismatch | Figure]:
    """`at_once` races compile together."""
    with ThreadPoolExecutor(at_once) as pool:  # A group first writes its weights or images.
        makers = [races.GROUPS[group] for group in groups if group in races.GROUPS]
        every = [race for made in pool.map(lambda make: [*make(setting)], makers) for race in made]
    for start in range(0, len(every), at_once):
        yield from racing.run(every[start : start + at_once], seconds, setting.is_gpu)
    if "loop" in groups:
        yield from figures.loop_shares(setting.scratch, None if setting.is_gpu else 5)
    if "start" in groups:
        yield from figures.start_up(setting.scratch)
    if "learning" in groups:
        bccd = setting.data / NEEDS["learning"]
        yield from learning.results(bccd, setting.peer_python, setting.keeping, setting.scratch)


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse(argv)
    with tempfile.TemporaryDirectory() as scratch:
        # Both sides start from empty caches, and share one device.
        os.environ.update(
            JAXDET_CACHE=f"{scratch}/jaxdet",
            TORCHINDUCTOR_CACHE_DIR=f"{scratch}/inductor",
            XLA_PYTHON_CLIENT_PREALLOCATE="false",
            XLA_PYTHON_CLIENT_MEM_FRACTION="0.95",
            CUDA_VISIBLE_DEVICES=os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        )
        machine = racing.result_of(races.ours("models.machine"))
        is_gpu = machine["is_gpu"]
        os.environ["BENCHMARK_DEVICE"] = "cuda" if is_gpu else "cpu"
        peaks = {
            dtype: racing.result_of(races.ours("models.peak_flops", dtype=dtype)) if is_gpu else 0
            for dtype in ["float32", *["bfloat16"] * (is_gpu or flags.bfloat16)]
        }
        groups = flags.only or [*(ON_A_GPU if is_gpu else GROUPS)]
        if is_gpu and (on_cpu := [group for group in groups if group in NEEDS]):
            raise SystemExit(f"The peers of {on_cpu[0]} run on the CPU. Set JAX_PLATFORMS=cpu.")
        for group in [g for g in groups if g in NEEDS and not (flags.data / NEEDS[g]).is_dir()]:
            print(f"Skipping {group}: --data has no {NEEDS[group]}.", file=sys.stderr)
            groups.remove(group)

        cores = len(os.sched_getaffinity(0))
        # A GPU's host has cores to spare. A race's processes take up to 10 GiB of the GPU.
        at_once = max(1, min(cores // 2, machine["memory"] // (10 * 2**30)))
        title = f"JAX {machine['jax']} on {machine['kind']}, with {cores} cores"
        report = Report(flags.output, title, GROUPS)
        setting = races.Setting(flags.peer_python, Path(scratch), flags.data, is_gpu, peaks)
        begun, mismatches = set[str](), list[str]()
        for one in measured(groups, setting, flags.seconds or (2 if is_gpu else 8), at_once):
            if one.group not in begun:
                report.forget(one.group)
                begun.add(one.group)
            if isinstance(one, Mismatch):
                print(f"{one.title}: the results differ. {one.cause}", file=sys.stderr)
                mismatches.append(one.title)
                continue
            report.add(one)
            cells = race_row(one) if isinstance(one, Result) else figure_row(one)
            print(*cells, sep=" | ", file=sys.stderr)
    print(report.text())
    if mismatches:
        raise SystemExit(f"Not timed, since the results differ: {'; '.join(mismatches)}.")


if __name__ == "__main__":
    main()
