"""Times MobileNetV2 SSD (`ssd.py:ssdlite`) beside torchvision, on whatever device is there.

    python -m experiments.benchmarks.ssd_speed --peer_python=.venv-peer/bin/python

Both sides get the same weights, images and boxes, and must agree before they are timed. They take
turns, so that a busy machine slows both.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax import traverse_util

import jaxdet
from jaxdet import Batch, Instances, detectors, devices
from jaxdet.nets.layers import BatchNorm, Conv
from jaxdet.runtime import tune_process
from jaxdet.training import start
from jaxdet.training.step import make_step

CLASSES, SIZE, OBJECTS, CANDIDATES = 20, 320, 8, 500
TORCH_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}
# The allocator settings of `tune_process`, which the peer gets too.
PEER_MALLOC = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**62),
}


def random_batch(count: int) -> Batch:
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, SIZE / 2, (count, OBJECTS, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(30, SIZE / 2, corners.shape)], -1)
    labels = rng.integers(0, CLASSES, (count, OBJECTS), np.int32)
    truth = Instances(boxes.astype(np.float32), labels, np.ones(labels.shape, bool))
    images = rng.integers(0, 256, (count, SIZE, SIZE, 3), np.uint8)
    return Batch(images, np.full((count, 2), SIZE, np.int32), truth)


def for_torch(detector: jaxdet.Detector, variables: dict, batch: Batch) -> dict[str, np.ndarray]:
    """Each layer's arrays in PyTorch's layout, numbered in the order that the layers run."""
    order = []

    def note(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
        if isinstance(context.module, Conv | BatchNorm) and context.method_name == "__call__":
            order.append(context.module.path)
        return call(*args, **kwargs)

    with nn.intercept_methods(note):
        jax.eval_shape(lambda: detector.apply(variables, batch.images, batch.sizes, train=False))
    return {
        f"{order.index(path[1:-1])}/{TORCH_NAMES[path[-1]]}": x.transpose(3, 2, 0, 1)
        if x.ndim == 4
        else x
        for path, x in traverse_util.flatten_dict(jax.device_get(variables)).items()
    }


def prepare(batch: Batch) -> tuple[dict[str, Callable], dict[str, Any]]:
    """Our jobs, and what the peer needs to do the same ones."""
    optimizer = dict(name="sgd", learning_rate=0, weight_decay=4e-5, clip_norm=0)
    fields = {
        "init.backbone": "",
        "train.steps": 1000,
        "optimizer": optimizer,
        "model.mining.min_negatives": 0,
    }
    config = jaxdet.load_config("ssd:ssdlite", fields | {"model.style.norm_momentum": 0})
    detector = detectors.build(config, CLASSES)
    variables = start.initial_variables(config, detector)

    # Random weights become a fair stand-in for trained ones with the batch's own statistics, and
    # with a threshold that leaves NMS a usual number of candidates.
    outputs, statistics = jax.jit(lambda v, x: detector.apply(v, x, None, train=True))(
        variables, batch.images
    )
    variables |= statistics
    scores = np.sort(jax.nn.softmax(outputs.logits)[..., 1:], axis=None)
    config.model.nms.score_threshold = float(scores[-CANDIDATES * len(batch.images)])

    @jax.jit
    def detect(variables: dict, images: jax.Array, sizes: jax.Array) -> Instances:
        return detector.decode(detector.apply(variables, images, sizes, train=False)[0], sizes)

    def infer(images: jax.Array, sizes: jax.Array) -> list[float]:
        found = jax.device_get(detect(variables, images, sizes))
        return found.scores[0][found.valid[0]].tolist()

    state, step = start.placed(config, variables), make_step(config, detector)
    placed = jax.device_put(batch, devices.by_image())
    first = jax.device_put((batch.images[:1], batch.sizes[:1]))

    def train() -> float:
        nonlocal state
        state, metrics = jax.block_until_ready(step(state, placed))
        return float(metrics["loss"])

    jobs = {
        "infer_one": lambda: infer(*first),
        "infer": lambda: infer(placed.images, placed.sizes),
        "train": train,
    }
    case = dict(
        images=batch.images, boxes=batch.truth.boxes, labels=batch.truth.labels, classes=CLASSES
    )
    return jobs, case | dict(score_threshold=config.model.nms.score_threshold) | for_torch(
        detector, variables, batch
    )


def compare(job: str, ours: Callable, peer: subprocess.Popen, rounds: int) -> str:
    """A row of the table."""
    assert peer.stdin
    assert peer.stdout
    seconds = []
    for _ in range(2 + rounds):  # The first two compile and warm up.
        begin = time.perf_counter()
        result = ours()
        elapsed = time.perf_counter() - begin
        print(job, file=peer.stdin, flush=True)
        their_time, their_result = json.loads(peer.stdout.readline())
        # The loss, or the first image's best scores. A GPU rounds float32 products.
        np.testing.assert_allclose(
            np.ravel(result)[:20],
            np.ravel(their_result)[:20],
            rtol=2e-2 if jax.default_backend() == "gpu" else 2e-3,
        )
        seconds.append((elapsed, their_time))
        time.sleep(0.05)  # PyTorch's threads spin for a while after their work.
    timed = np.array(seconds[2:])
    low, ratio, high = np.percentile(timed[:, 1] / timed[:, 0], [25, 50, 75])
    mine, theirs = 1000 * np.median(timed, 0)
    return f"{mine:.1f} ms | {theirs:.1f} ms | {ratio:.2f} ({low:.2f} to {high:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--peer_python", default=sys.executable, help="a Python that has torchvision"
    )
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=15)
    flags = parser.parse_args()
    if subprocess.run(
        [flags.peer_python, "-c", "import torchvision"], capture_output=True
    ).returncode:
        parser.error("--peer_python must have experiments/benchmarks/requirements.txt installed")

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The peer shares the device.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    tune_process()
    jobs, case = prepare(random_batch(flags.batch_size))
    titles = {
        "infer_one": "Inference with NMS, batch 1",
        "infer": f"Inference with NMS, batch {flags.batch_size}",
        "train": f"Training step, batch {flags.batch_size}",
    }
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(path := Path(scratch, "case.npz"), **case)
        device = "cuda" if jax.default_backend() == "gpu" else "cpu"
        command = [
            flags.peer_python,
            str(Path(__file__).with_name("torchvision_ssd.py")),
            str(path),
            device,
        ]
        with subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | PEER_MALLOC,
        ) as peer:
            assert peer.stdout
            version = json.loads(peer.stdout.readline())
            print(
                f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} cores\n"
            )
            print(f"| Work | jaxdet | {version} | Speed ratio (quartiles) |")
            print("| --- | --- | --- | --- |")
            for job, ours in jobs.items():
                print(f"| {titles[job]} | {compare(job, ours, peer, flags.rounds)} |", flush=True)


if __name__ == "__main__":
    main()
