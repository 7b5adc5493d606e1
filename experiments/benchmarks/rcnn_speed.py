"""Times Faster R-CNN (`faster_rcnn.py:torchvision`) beside torchvision, on the device at hand.

    python -m experiments.benchmarks.rcnn_speed --peer_python=.venv-peer/bin/python

Both sides have the same weights, frozen layers, proposal counts, images and boxes. They take turns,
so that a busy machine slows both.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

import jaxdet
from experiments.benchmarks import models
from jaxdet import Batch, devices
from jaxdet.data import canvases, loader
from jaxdet.data.dataset import Example
from jaxdet.training import start
from jaxdet.training.step import make_step


def prepare(weights: Path, batch: Batch) -> dict[str, Callable]:
    overrides = {
        "data.size": batch.images.shape[1:3],
        "model.style.norm_epsilon": 1e-5,
        "optimizer.learning_rate": 0,
        "train.steps": 1000,
    }
    model = jaxdet.load("faster_rcnn:torchvision", weights=weights, overrides=overrides)
    data, count = model.config.data, len(batch.images)
    canvas = canvases.canvas_for(data.size, data, pad_to=32)
    examples = (Example("", image, batch.truth.take(i)) for i, image in enumerate(batch.images))
    items = [loader.place(example, data, canvas)[0] for example in examples]
    placed = jax.device_put(loader.collate(items, models.OBJECTS, count), devices.by_image())
    state = start.placed(model.config, model.variables)
    step = make_step(model.config, model.detector)

    def train() -> float:
        nonlocal state
        state, metrics = jax.block_until_ready(step(state, placed))
        return float(metrics["loss"])

    return {"infer": lambda: model.predict(batch.images[:1])[0].scores.tolist(), "train": train}


def check(ours: Any, theirs: Any) -> None:
    """The best scores agree. So does the loss, as far as two random samples can."""
    assert len(np.ravel(theirs)) in (1, 100), "NMS had too little to do"
    if isinstance(ours, float):
        np.testing.assert_allclose(ours, theirs, rtol=0.1)
    else:
        np.testing.assert_allclose(ours[:20], theirs[:20], rtol=models.tolerance())


def main() -> None:
    parser = models.parser(__doc__, batch_size=2, rounds=7)
    parser.add_argument("--size", type=int, nargs=2, default=(800, 1056), help="height and width")
    flags = parser.parse_args()
    models.share_the_device()
    batch = models.random_batch(flags.batch_size, tuple(flags.size), classes=90)
    titles = {"infer": "Prediction, one image", "train": f"Training step, batch {flags.batch_size}"}
    with tempfile.TemporaryDirectory() as scratch:
        path, weights = Path(scratch, "case.npz"), Path(scratch, "weights.safetensors")
        np.savez(path, images=batch.images, boxes=batch.truth.boxes, labels=batch.truth.labels)
        with models.peer(flags, "torchvision_rcnn.py", path) as peer:
            safetensors.numpy.save_file(dict(np.load(weights.with_suffix(".npz"))), weights)
            models.race(peer, prepare(weights, batch), titles, check, flags.rounds)


if __name__ == "__main__":
    main()
