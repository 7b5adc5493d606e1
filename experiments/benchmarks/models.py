"""What the benchmarks of whole models share: their flags, their input and their table."""

import argparse
import contextlib
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
import numpy as np

from experiments.benchmarks.peer import Peer, started
from jaxdet import Batch, Instances
from jaxdet.runtime import tune_process

OBJECTS = 8


def parser(description: str | None, rounds: int, batch_size: int = 0) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    flags.add_argument("--peer_python", default=sys.executable, help="that of the peer")
    if batch_size:
        flags.add_argument("--batch_size", type=int, default=batch_size)
    flags.add_argument("--rounds", type=int, default=rounds)
    return flags


def share_the_device() -> None:
    """One device, with room left on it for the peer."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    tune_process()


def tolerance() -> float:
    """A GPU rounds float32 products, which has put the two sides' scores 2% apart."""
    return 5e-2 if jax.default_backend() == "gpu" else 2e-3


def random_batch(count: int, size: tuple[int, ...], classes: int) -> Batch:
    rng, half = np.random.default_rng(0), min(size) / 2
    corners = rng.uniform(0, half, (count, OBJECTS, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(30, half, corners.shape)], -1)
    labels = rng.integers(0, classes, (count, OBJECTS), np.int32)
    truth = Instances(boxes.astype(np.float32), labels, np.ones(labels.shape, bool))
    images = rng.integers(0, 256, (count, *size, 3), np.uint8)
    return Batch(images, np.full((count, 2), size, np.int32), truth)


def peer(
    flags: argparse.Namespace, script: str, case: Path
) -> contextlib.AbstractContextManager[Peer]:
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    return started(flags.peer_python, script, case, device)


def race(
    peer: Peer,
    jobs: Mapping[str, Callable],
    titles: Mapping[str, str],
    check: Callable,
    rounds: int,
) -> None:
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} cores\n")
    print(f"| Work | jaxdet | {peer.version} | Speed ratio (quartiles) |")
    print("| --- | --- | --- | --- |")
    for job, ours in jobs.items():
        mine, theirs, ratio = peer.compare(job, ours, check, rounds)
        times = f"{1000 * mine:.1f} ms | {1000 * theirs:.1f} ms"
        print(f"| {titles[job]} | {times} | {ratio} |", flush=True)
