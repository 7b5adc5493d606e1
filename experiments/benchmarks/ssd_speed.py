"""Times MobileNetV2 SSD (`ssd.py:ssdlite`) beside torchvision, on whatever device is there.

    python -m experiments.benchmarks.ssd_speed --peer_python=.venv-peer/bin/python

Both sides get the same weights, images and boxes, and must agree before they are timed. They take
turns, so that a busy machine slows both.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax import traverse_util

import jaxdet
from experiments.benchmarks import models
from jaxdet import Batch, Instances, detectors, devices
from jaxdet.nets.layers import BatchNorm, Conv
from jaxdet.training import start
from jaxdet.training.step import make_step

CLASSES, SIZE, CANDIDATES = 20, 320, 500
TORCH_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}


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


def check(ours: Any, theirs: Any) -> None:
    """The loss, or the first image's best scores."""
    np.testing.assert_allclose(np.ravel(ours)[:20], np.ravel(theirs)[:20], rtol=models.tolerance())


def main() -> None:
    flags = models.parser(__doc__, batch_size=8, rounds=15).parse_args()
    models.share_the_device()
    jobs, case = prepare(models.random_batch(flags.batch_size, (SIZE, SIZE), CLASSES))
    titles = {
        "infer_one": "Inference with NMS, batch 1",
        "infer": f"Inference with NMS, batch {flags.batch_size}",
        "train": f"Training step, batch {flags.batch_size}",
    }
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(path := Path(scratch, "case.npz"), **case)
        with models.peer(flags, "torchvision_ssd.py", path) as peer:
            models.race(peer, jobs, titles, check, flags.rounds)


if __name__ == "__main__":
    main()
