"""Augmentations that mirror or turn the pixels, and the boxes and masks with them."""

import functools
import re
from typing import Annotated, Literal

import cv2
import numpy as np
import pydantic
from numpy.random import Generator

from jaxdet.conventions import ANY_CLASS
from jaxdet.data.augment.context import Context
from jaxdet.data.dataset import Example
from jaxdet.data.geometry import warp
from jaxdet.errors import UserError, suggest
from jaxdet.parts import Fraction, Pairs

# A word of a name: in `left_hand`, `turn left`, `LeftEye` or `LEFT`, but not in `bright`.
_SIDE = re.compile(
    r"(?:(?<![A-Za-z])(?:left|right)|Left|Right)(?![a-z])|(?<![A-Z])(?:LEFT|RIGHT)(?![A-Z])"
)
_OTHER_SIDE = {"left": "right", "Left": "Right", "LEFT": "RIGHT"}
_OTHER_SIDE |= {right: left for left, right in _OTHER_SIDE.items()}


def _flip(example: Example, axis: int) -> Example:
    truth, ends = example.truth, [1 - axis, 3 - axis]
    boxes = truth.boxes.copy()
    boxes[:, ends] = example.image.shape[axis] - truth.boxes[:, ends[::-1]]
    masks = None if truth.masks is None else np.flip(truth.masks, 1 + axis)
    return Example(
        example.name, cv2.flip(example.image, axis), truth.replace(boxes=boxes, masks=masks)
    )


@functools.lru_cache(maxsize=8)
def mirrored_labels(
    class_names: tuple[str, ...], swap: tuple[tuple[str, str], ...], swap_sides: bool
) -> np.ndarray:
    """What each label becomes in a mirror. The last entry is for `ANY_CLASS`."""
    labels = {name: label for label, name in enumerate(class_names)}
    table = np.array([*range(len(class_names)), ANY_CLASS], np.int32)
    for name, label in labels.items() if swap_sides else ():
        table[label] = labels.get(_SIDE.sub(lambda side: _OTHER_SIDE[side[0]], name), label)
    for pair in swap:
        for name in pair:
            if name not in labels:
                raise UserError(f"flip's swap: there is no class '{name}'. {suggest(name, labels)}")
        first, second = (labels[name] for name in pair)
        table[first], table[second] = second, first
    return table


def flip(
    example: Example,
    rng: Generator,
    context: Context | None = None,
    *,
    horizontal: Fraction = 0.5,
    vertical: Fraction = 0.0,
    swap: Pairs = (),
    swap_sides: bool = True,
) -> Example:
    """Mirror each way with its own probability.

    From left to right, the pairs of classes in `swap` change places. With `swap_sides`, so do
    those whose names differ only in the words left and right.
    """
    mirrored = context and mirrored_labels(context.class_names, swap, swap_sides)
    if rng.random() < vertical:
        example = _flip(example, 0)
    if rng.random() < horizontal:
        example = _flip(example, 1)
        if mirrored is not None:
            labels = mirrored[example.truth.labels]
            example = example._replace(truth=example.truth.replace(labels=labels))
    return example


def quarter_turn(
    example: Example, rng: Generator, *, probability: Fraction = 0.75, most: Literal[1, 2, 3] = 3
) -> Example:
    """From one to `most` quarter turns. By default all four ways up are equally likely."""
    turns = rng.integers(1, most + 1) if rng.random() < probability else 0
    name, image, truth = example
    for _ in range(turns):  # Anticlockwise.
        x1, y1, x2, y2 = truth.boxes.T
        boxes = np.stack([y1, image.shape[1] - x2, y2, image.shape[1] - x1], -1)
        masks = None if truth.masks is None else np.rot90(truth.masks, axes=(1, 2))
        image = cv2.rotate(image, cv2.ROTATE_90_COUNTERCLOCKWISE)
        truth = truth.replace(boxes=boxes, masks=masks)
    return Example(name, image, truth)


def rotate(
    example: Example,
    rng: Generator,
    *,
    degrees: Annotated[float, pydantic.Field(ge=0, le=180)] = 10.0,
    probability: Fraction = 0.5,
    min_visible: Fraction = 0.25,
) -> Example:
    """Turn about the centre by up to `degrees` either way. The image keeps its size."""
    if rng.random() >= probability:
        return example
    height, width = example.image.shape[:2]
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), rng.uniform(-degrees, degrees), 1)
    return warp(example, matrix, width, height, min_visible)
