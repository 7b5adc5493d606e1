"""Kills training at seeded random moments, resumes it, and compares it with a run left alone.

python -m experiments.benchmarks.kills
"""

import argparse
import collections
import concurrent.futures
import contextlib
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from tensorboardX.proto.event_pb2 import Event

from jaxdet.data.formats.record_files import Spool, TFRecordFile

MAIN = Path(__file__).parents[2] / "main.py"
STEPS = 100
SHORT = {
    "data.size": 128,
    "train.steps": STEPS,
    "train.batch_size": 4,
    "train.ema": 0.9,
    "train.log_every": 4,
    "train.checkpoint_every": 37,
    "eval.every": 50,
    "eval.max_images": 16,
}
RUNS: dict[str, dict[str, Any]] = {
    "ssd": {"train.accumulate": 2},
    "faster_rcnn": {},
    "yolo": {"data.multiscale.factors": (0.75, 1.25), "data.multiscale.every": 3},
}


class Kill(NamedTuple):
    place: str  # What the run was doing, by the files that it left.
    is_same: bool


def command(name: str, overrides: Mapping[str, Any]) -> list[str]:
    fields = (
        f"--config.{key}={value}" for key, value in (SHORT | RUNS[name] | {**overrides}).items()
    )
    return [sys.executable, str(MAIN), f"--config={name}", *fields]


def finish(line: Sequence[str], workdir: Path) -> None:
    done = subprocess.run([*line, f"--workdir={workdir}"], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)


def events(workdir: Path) -> list[tuple[str, int, bytes]]:
    """All that TensorBoard would show, in order: each run, step and summary."""
    return [
        (path.parent.name, event.step, event.summary.SerializeToString())
        for path in sorted(workdir.glob("tensorboard/*/events*"))
        for _, data in TFRecordFile(path, Spool()).scan()
        if (event := Event.FromString(data)).HasField("summary")
    ]


def outcome(workdir: Path, step: int = STEPS) -> list[Any]:
    """The metrics, the events, and each array of the last checkpoint as Orbax alone reads it."""
    last, reader = workdir / f"checkpoints/{step}", ocp.PyTreeCheckpointer()
    trees = [reader.restore(last / item) for item in ("variables", "optimizer", "average")]
    arrays = [np.asarray(x).tobytes() for x in jax.tree.leaves(trees)]
    return [(workdir / "metrics.jsonl").read_bytes(), events(workdir), arrays]


def _lines(workdir: Path) -> int:
    """-1 until the run has begun to write."""
    with contextlib.suppress(FileNotFoundError):
        return (workdir / "metrics.jsonl").read_bytes().count(b"\n")
    return 0 if (workdir / "config.json").exists() else -1


def _is_saving(workdir: Path) -> bool:
    return (workdir / "checkpoints/.scratch").exists()


def _wait(process: subprocess.Popen, has_come: Callable[[], bool]) -> None:
    while process.poll() is None and not has_come():
        time.sleep(0.001)


def kill(line: Sequence[str], workdir: Path, lines: int, rng: np.random.Generator) -> str | None:
    """After one of its `lines` of metrics; half the time, in a save. None: too late."""
    first, in_save, delay = int(rng.integers(lines)), bool(rng.random() < 0.5), rng.random()
    quiet: Any = dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    with subprocess.Popen([*line, f"--workdir={workdir}"], **quiet) as process:
        _wait(process, lambda: _lines(workdir) >= first)
        _wait(process, lambda: _is_saving(workdir) == in_save)
        time.sleep(delay * (0.4 if in_save else 0.05))
        process.kill()
    if process.returncode not in (0, -signal.SIGKILL):
        raise RuntimeError(f"{line} ended with status {process.returncode}.")
    if (workdir / f"checkpoints/{STEPS}").exists():
        return None
    if _is_saving(workdir):
        return "in a save"
    return "between saves" if any(workdir.glob("checkpoints/*")) else "before any save"


def trial(line: Sequence[str], whole: Path, seed: Sequence[int]) -> Kill:
    rng = np.random.default_rng(seed)
    while True:
        with tempfile.TemporaryDirectory() as folder:
            if place := kill(line, workdir := Path(folder), _lines(whole), rng):
                finish(line, workdir)
                return Kill(place, outcome(workdir) == outcome(whole))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2, help="trials at a time")
    flags, places = parser.parse_args(), ("before any save", "in a save", "between saves")
    print(f"| Detector | Kills | {' | '.join(places)} | Equal bit for bit |\n{'| --- ' * 6}|")
    unlike = 0
    for number, name in enumerate(RUNS):
        with (
            tempfile.TemporaryDirectory() as whole,
            concurrent.futures.ThreadPoolExecutor(flags.jobs) as pool,
        ):
            finish(line := command(name, {}), Path(whole))
            seeds = [(flags.seed, k) for k in range(number, flags.kills, len(RUNS))]
            trials = [pool.submit(trial, line, Path(whole), seed) for seed in seeds]
            kills = [one.result() for one in trials]
        counts, same = collections.Counter(k.place for k in kills), sum(k.is_same for k in kills)
        cells = name, len(kills), *(counts[place] for place in places), same
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
        unlike += len(kills) - same
    sys.exit(bool(unlike))


if __name__ == "__main__":
    main()
