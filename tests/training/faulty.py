"""Parts that watch a run from within, or that make it fail. A config names them by import path."""

import os
import threading
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jaxdet.detectors import ssd

ModelSettings = ssd.ModelSettings
plans = []  # `(calls to let pass, what to do then)`, for `scripted`.
released = threading.Event()


def scripted(example, rng):
    """An augmentation that changes nothing until a plan says so. It draws nothing."""
    if plans:
        calls, action = plans.pop()
        if not calls:
            return action(example) or example
        plans.append((calls - 1, action))
    return example


def poisoned(example, rng, *, image: str):
    if Path(example.name).stem != image:
        return example
    return example._replace(image=np.full(example.image.shape, np.nan, np.float32))


def noted(example, rng):
    """Each process lists the images that it has loaded."""
    with open(f"{os.environ['NOTES']}.{os.getpid()}", "a") as notes:
        notes.write(example.name + "\n")
    return example


def build(config, num_classes):
    """An SSD whose metrics hold a checksum of its batch, in which each value's place counts."""
    detector = ssd.build(config, num_classes)

    def checksums(x):
        flat = x.reshape(len(x), -1).astype(jnp.uint32)
        return (flat * jnp.arange(1, 1 + flat.shape[1], dtype=jnp.uint32)).sum(1)

    def apply(variables, images, sizes, **context):
        outputs, state = detector.apply(variables, images, sizes, **context)
        return (outputs, checksums(images)), state

    def loss(outputs, truth, **context):
        terms, metrics = detector.loss(outputs[0], truth, **context)
        each = outputs[1] + checksums(64 * truth.boxes) + checksums(truth.labels + truth.valid)
        seen = {"checksum": checksums(each[None])[0] % 2**24, "rows": truth.valid.shape[1]}
        return terms, metrics | {name: jnp.float32(value) for name, value in seen.items()}

    return detector._replace(
        apply=apply, loss=loss, decode=lambda outputs, sizes: detector.decode(outputs[0], sizes)
    )
