"""The wall time from a command to a validation AP50 of 0.85 on BCCD, from random weights."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from experiments.benchmarks.racing import ROOT, Result, Side
from experiments.benchmarks.serving import resident

GOAL, SEEDS = 0.85, (0, 1, 2)
# For each side, the quickest schedule that was found. A peer scores none of its first epochs.
OURS = {"train.steps": 80, "optimizer.learning_rate": 0.05, "eval.every": 20, "eval.drawn": 0}
_YOLO: dict[str, Any] = dict(model="yolo11n.yaml", imgsz=320, rect=True, epochs=24)
_YOLO |= dict(optimizer="AdamW", lr0=0.004, batch=8, nbs=8, warmup_epochs=1, warmup_bias_lr=0)
_YOLO |= dict(mosaic=0, close_mosaic=0, scale=0.1, translate=0.05, hsv_s=0.2, hsv_v=0.2)
_YOLO |= dict(channels_last=True, unscored=12)
_SSDLITE = dict(epochs=18, batch=8, rate=0.004, unscored=9, anchors=(0.07, 0.5))
PEERS: dict[str, tuple[str, dict[str, Any]]] = {
    "Ultralytics YOLO11n": ("ultralytics", _YOLO),
    "torchvision SSDLite": ("ssdlite", _SSDLITE),
}


def until(
    is_there: Callable[[dict], bool], command: Sequence[object], workdir: Path, **environment: str
) -> tuple[float, int]:
    """Seconds until the command writes such a line of `metrics.jsonl`, and its peak memory."""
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
            if any(is_there(json.loads(line)) for line in lines):
                process.kill()
                return time.perf_counter() - start, memory
            if has_ended:
                log.seek(0)
                raise SystemExit(f"{log.read()[-2000:]}{lines[-3:]}\n{command} ended too soon.")
            memory = max(memory, resident("VmHWM", process.pid))
            time.sleep(0.05)


def train_command(workdir: Path, fields: Mapping[str, object]) -> list[object]:
    flags = [f"--config.{name}={value}" for name, value in fields.items()]
    return [sys.executable, "main.py", "--config=configs/ssd.py", f"--workdir={workdir}", *flags]


def _has_learnt(line: dict) -> bool:
    return line.get("val/AP50", 0) >= GOAL


def results(
    bccd: Path, peer_python: str, peer_environment: Mapping[str, str], scratch: Path
) -> Iterator[Result]:
    """For each seed, the sides run one after another. The peers get the data in their formats."""
    for kind in ("coco", "yolo"):
        flags = [f"--input={bccd}", f"--format={kind}", f"--output={scratch / kind}"]
        subprocess.run([sys.executable, "main.py", "convert", *flags], cwd=ROOT, check=True)
    runs: dict[str, list[tuple[float, int]]] = {name: [] for name in ("cold", "warm", *PEERS)}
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
                command = train_command(workdir, {**OURS, "data.path": bccd, "seed": seed})
                cache = str(scratch / f"cache{seed}")
                own.append(until(_has_learnt, command, workdir, JAXDET_CACHE=cache))

    def side(name: str, title: str) -> Side:
        seconds, memories = zip(*runs[name], strict=True)
        return Side(title, list(seconds), 0.0, max(memories))

    for peer in PEERS:
        for state, cache in {"cold": "an empty", "warm": "a warm"}.items():
            title = f"To AP50 {GOAL} on BCCD, from {cache} cache"
            yield Result("learning", title, side(state, "jaxdet"), side(peer, peer), 10.0)
