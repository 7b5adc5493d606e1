"""The sizes and areas by which augmentations choose a window."""

import numpy as np

from jaxdet.data.dataset import Example
from jaxdet.parts import Positive

Range = tuple[Positive, Positive]  # The least and the greatest.


def size_of(example: Example) -> np.ndarray:
    """Width and then height, in the order of a box's corners."""
    return np.array(example.image.shape[1::-1])


def real_boxes(example: Example) -> np.ndarray:
    """Without the ignore regions."""
    return example.truth.boxes[~example.truth.ignored()]


def areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)


def shared_areas(boxes: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """`[windows, boxes]`: how much of each box lies in each window."""
    starts = np.maximum(boxes[:, :2], windows[:, None, :2])
    ends = np.minimum(boxes[:, 2:], windows[:, None, 2:])
    return (ends - starts).clip(0).prod(2)
