"""Generated inputs, which the two sides of a race each make for themselves, with NumPy alone."""

from typing import NamedTuple

import numpy as np

SSD300_ANCHORS = 8732


class Scenes(NamedTuple):
    images: np.ndarray  # uint8 [b, h, w, 3]
    boxes: np.ndarray  # [b, n, 4], on whole pixels. An object's mask is the left half of its box.
    labels: np.ndarray  # [b, n], from 0


def _boxes(
    rng: np.random.Generator, shape: tuple[int, ...], side: int, least: int = 16
) -> np.ndarray:
    corners = rng.integers(0, side // 2, (*shape, 2))
    sides = 2 * rng.integers(least // 2, side // 4, corners.shape)
    return np.concatenate([corners, corners + sides], -1, dtype=np.float32)


def scenes(count: int, size: tuple[int, ...], classes: int, objects: int = 8) -> Scenes:
    """Patches of colour with noise. The first images are the same for any count."""
    (height, width), images = size, []
    for number in range(count):
        rng = np.random.default_rng(number)
        patches = rng.integers(0, 200, (height // 23 + 1, width // 31 + 1, 3), np.uint8)
        noise = rng.integers(0, 56, (height, width, 3), np.uint8)
        images.append(patches.repeat(23, 0).repeat(31, 1)[:height, :width] + noise)
    labels = rng.integers(0, classes, (count, objects), np.int32)
    # A smaller box lies whole in several of SSD's anchors, and rounding decides which is its best.
    boxes = _boxes(rng, labels.shape, min(size), least=min(size) // 5)
    return Scenes(np.stack(images), boxes, labels)


def head_outputs(count: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """SSD300's box codes and logits. As in a trained one, about 1% of the scores pass 0.01."""
    rng = np.random.default_rng(0)
    logits = 1.2 * rng.standard_normal((count, SSD300_ANCHORS, 1 + classes), np.float32)
    logits[..., 0] = 7.5
    return rng.standard_normal((count, SSD300_ANCHORS, 4), np.float32), logits


def coco_results(count: int, classes: int = 80) -> tuple[np.ndarray, ...]:
    """As in COCO's validation set: seven objects and a hundred detections an image.

    The boxes and labels of the objects; then the boxes, labels and scores of the detections, a
    third of which lie near an object.
    """
    rng = np.random.default_rng(0)
    boxes, labels = _boxes(rng, (count, 7), 480), rng.integers(0, classes, (count, 7))
    near = np.tile(boxes, (1, 5, 1)) + rng.uniform(-7, 7, (count, 35, 4)).astype(np.float32)
    found = np.concatenate([near, _boxes(rng, (count, 65), 480)], 1)
    guesses = np.concatenate([np.tile(labels, 5), rng.integers(0, classes, (count, 65))], 1)
    return boxes, labels, found, guesses, rng.random((count, 100), np.float32)
