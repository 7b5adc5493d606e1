"""The wall time from a command to a validation AP50 of 0.85 on BCCD, from random weights."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from experiments.benchmarks.racing import ROOT, Result, Side
from experiments.benchmarks.serving import resident

GOAL, SEEDS = 0.85, (0, 1, 2)
# For each side, the quickest schedule that was found. A peer scores none of its first epochs.
_STEPS = 80
OURS = {"optimizer.learning_rate": 0.05, "eval.every": 20, "eval.drawn": 0}
_YOLO: dict[str, Any] = dict(model="yolo11n.yaml", imgsz=320, rect=True, epochs=24)
_YOLO |= dict(optimizer="AdamW", lr0=0.004, batch=8, nbs=8, warmup_epochs=1, warmup_bias_lr=0)
_YOLO |= dict(mosaic=0, close_mosaic=0, scale=0.1, translate=0.05, hsv_s=0.2, hsv_v=0.2)
_YOLO |= dict(channels_last=True, unscored=12)
_SSDLITE = dict(epochs=22, batch=8, rate=0.004, unscored=11, anchors=(0.07, 0.5))
PEERS: dict[str, tuple[str, dict[str, Any]]] = {
    "Ultralytics YOLO11n": ("ultralytics", _YOLO),
    "torchvision SSDLite": ("ssdlite", _SSDLITE),
}


class Run(NamedTuple):
    seconds: float
    memory: int  # At its peak.
    is_there: bool  # False: its schedule ended first.


def until(
    is_there: Callable[[dict], bool], command: Sequence[object], workdir: Path, **environment: str
) -> Run:
    """Until the command writes such a line of `metrics.jsonl`, or ends."""
    metrics, start, memory = workdir / "metrics.jsonl", time.perf_counter(), 0
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            [*map(str, command)], stdout=log, stderr=log, cwd=ROOT, env=os.environ | environment
        ) as process,
    ):
        while True:
            has_ended = process.poll() is not None
            lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
            if process.returncode:
                log.seek(0)
                raise SystemExit(f"{log.read()[-2000:]}{command} failed.")
            if (found := any(is_there(json.loads(line)) for line in lines)) or has_ended:
                process.kill()
                return Run(time.perf_counter() - start, memory, found)
            memory = max(memory, resident("VmHWM", process.pid))
            time.sleep(0.05)


def train_command(workdir: Path, fields: Mapping[str, object]) -> list[object]:
    flags = [f"--config.{name}={value}" for name, value in fields.items()]
    return [sys.executable, "main.py", "--config=configs/ssd.py", f"--workdir={workdir}", *flags]


def _has_learnt(line: dict) -> bool:
    return line.get("val/AP50", 0) >= GOAL


def _ours(workdir: Path, fields: Mapping[str, object], cache: str) -> Run:
    """A run that ends short is resumed with more steps, and all of its time counts."""
    seconds = 0.0
    for factor in (1, 2, 4):
        command = train_command(workdir, {**OURS, **fields, "train.steps": factor * _STEPS})
        run = until(_has_learnt, command, workdir, JAXDET_CACHE=cache)
        seconds += run.seconds
        if run.is_there:
            return run._replace(seconds=seconds)
    raise SystemExit(f"{command} did not reach an AP50 of {GOAL}.")


def results(
    bccd: Path, peer_python: str, peer_environment: Mapping[str, str], scratch: Path
) -> Iterator[Result]:
    """For each seed, the sides run one after another. The peers get the data in their formats."""
    for kind in ("coco", "yolo"):
        flags = [f"--input={bccd}", f"--format={kind}", f"--output={scratch / kind}"]
        subprocess.run([sys.executable, "main.py", "convert", *flags], cwd=ROOT, check=True)
    runs: dict[str, list[Run]] = {name: [] for name in ("cold", "warm", *PEERS)}
    for seed in SEEDS:
        for name, own in runs.items():
            workdir = Path(tempfile.mkdtemp(dir=scratch))
            if name in PEERS:
                peer, settings = PEERS[name]
                module = f"{__package__}.peers.learning"
                command = [peer_python, "-m", module, peer, scratch, workdir, seed]
                command.append(json.dumps(settings))
                own.append(until(_has_learnt, command, workdir, **peer_environment))
            else:
                fields = {"data.path": bccd, "seed": seed}
                own.append(_ours(workdir, fields, str(scratch / f"cache{seed}")))

    def side(name: str, title: str) -> Side:
        seconds, memories, reached = zip(*runs[name], strict=True)
        if short := reached.count(False):  # It would take longer, so the ratio is a lower bound.
            title += f", short of the goal with {short} of {len(SEEDS)} seeds"
        return Side(title, list(seconds), 0.0, max(memories))

    for peer in PEERS:
        for state, cache in {"cold": "an empty", "warm": "a warm"}.items():
            title = f"To AP50 {GOAL} on BCCD, from {cache} cache"
            yield Result("learning", title, side(state, "jaxdet"), side(peer, peer), 10.0)
