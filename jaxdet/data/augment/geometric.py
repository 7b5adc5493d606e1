"""Augmentations that move the pixels, and the boxes and masks with them."""

import functools
import math
import re
from typing import Annotated, Literal

import cv2
import numpy as np
import pydantic
from numpy.random import Generator

from jaxdet.conventions import ANY_CLASS
from jaxdet.data.augment.context import Context
from jaxdet.data.dataset import Example
from jaxdet.data.geometry import crop, warp
from jaxdet.errors import UserError, suggest
from jaxdet.parts import Fraction, Pairs, Positive

AtLeastOne = Annotated[float, pydantic.Field(ge=1)]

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
        for name in set(pair) - set(labels):
            raise UserError(f"flip's swap: there is no class '{name}'. {suggest(name, labels)}")
        table[[labels[name] for name in pair]] = [labels[name] for name in pair[::-1]]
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


def _ratio(rng: Generator, ratios: tuple[float, float]) -> float:
    return math.exp(rng.uniform(*np.log(sorted(ratios))))


def crop_to_aspect(
    example: Example,
    rng: Generator,
    *,
    aspect: tuple[Positive, Positive] = (1.0, 1.0),
    min_visible: Fraction = 0.25,
) -> Example:
    """The largest window whose width over height is drawn from `aspect`, at a random place."""
    size, ratio = np.array(example.image.shape[1::-1]), _ratio(rng, aspect)
    window = np.round(size[::-1] * (ratio, 1 / ratio)).astype(int).clip(1, size)
    x, y = rng.integers(0, size - window, endpoint=True)
    return crop(example, x, y, window[0], window[1], min_visible)


def pad_to_aspect(
    example: Example, rng: Generator, *, aspect: tuple[Positive, Positive] = (1.0, 1.0)
) -> Example:
    """The least canvas whose width over height is drawn from `aspect`, with the image anywhere."""
    size, ratio = np.array(example.image.shape[1::-1]), _ratio(rng, aspect)
    canvas = np.maximum(size, np.round(size[::-1] * (ratio, 1 / ratio)).astype(int))
    x, y = -rng.integers(0, canvas - size, endpoint=True)
    return crop(example, x, y, canvas[0], canvas[1])


def random_tile(
    example: Example,
    rng: Generator,
    *,
    size: Annotated[int, pydantic.Field(ge=32)] = 384,
    on_objects: Fraction = 0.8,
    min_visible: Fraction = 0.5,
) -> Example:
    """A square of a large image: around an object with probability `on_objects`, else anywhere.

    A model that is trained so also predicts, and is scored, tile by tile.
    """
    whole = np.array(example.image.shape[1::-1])
    window, objects = np.minimum(whole, size), example.truth.boxes[~example.truth.ignored()]
    corner = rng.random(2) * (whole - window + 1)
    if len(objects) and rng.random() < on_objects:
        corner = rng.choice(objects).reshape(2, 2).mean(0) - rng.random(2) * window
    x, y = corner.clip(0, whole - window).astype(int)
    return crop(example, x, y, window[0], window[1], min_visible)


def scale_jitter(
    example: Example,
    rng: Generator,
    *,
    scales: tuple[Positive, Positive] = (0.75, 1.33),
    aspect: AtLeastOne = 1.0,
    shift: Annotated[float, pydantic.Field(ge=0, le=0.5)] = 0.1,
    min_visible: Fraction = 0.25,
) -> Example:
    """Zoom by a factor drawn from `scales`, through a window at a random place.

    The window's shape changes by up to `aspect`, and it may move past its free range by `shift` of
    its size. What it leaves uncovered is filled.
    """
    scale = _ratio(rng, scales)
    squeeze = aspect ** rng.uniform(-0.5, 0.5)
    size = np.array(example.image.shape[1::-1])
    window = np.maximum(1, np.round(size / scale * (squeeze, 1 / squeeze))).astype(int)
    corner = rng.random(2) * (size - window) + rng.uniform(-shift, shift, 2) * np.minimum(
        size, window
    )
    x, y = np.clip(corner.astype(int), 1 - window, size - 1)
    return crop(example, x, y, window[0], window[1], min_visible)


def zoom_out(
    example: Example, rng: Generator, *, probability: Fraction = 0.5, max_ratio: AtLeastOne = 4.0
) -> Example:
    """SSD's expansion: the image at a random place on a canvas up to `max_ratio` times as wide."""
    if rng.random() >= probability:
        return example
    size = np.array(example.image.shape[1::-1])
    canvas = (size * rng.uniform(1, max_ratio)).astype(int)
    x, y = -rng.integers(0, canvas - size, endpoint=True)
    return crop(example, x, y, canvas[0], canvas[1])


def ssd_crop(
    example: Example,
    rng: Generator,
    *,
    min_scale: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.3,
    max_aspect: AtLeastOne = 2.0,
    min_ious: tuple[Fraction, ...] = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9),
) -> Example:
    """SSD's sampling: the whole image, or a patch with one of `min_ious` to an object.

    Objects whose centres lie in the patch stay. Others that reach into it become ignore regions.
    """
    choice = rng.integers(len(min_ious) + 1)
    objects = example.truth.boxes[~example.truth.ignored()]
    if choice == len(min_ious) or len(objects) == 0:
        return example
    size, centers = np.array(example.image.shape[1::-1]), (objects[:, :2] + objects[:, 2:]) / 2
    patches = np.ceil(size * rng.uniform(min_scale, 1, (50, 1, 2))).astype(int)  # Fifty tries.
    starts = rng.integers(0, size - patches, endpoint=True)
    ends = starts + patches
    shared = (np.minimum(objects[:, 2:], ends) - np.maximum(objects[:, :2], starts)).clip(0).prod(2)
    iou = shared / ((objects[:, 2:] - objects[:, :2]).prod(1) + patches.prod(2) - shared)
    inside = ((centers > starts) & (centers < ends)).all(2)
    shapely = patches.max(2) <= max_aspect * patches.min(2)
    if not (good := (shapely & inside & (iou >= min_ious[choice])).any(1)).any():
        return example
    first, ignore = good.argmax(), example.truth.ignored().copy()
    ignore[~ignore] = ~inside[first]
    (x, y), (width, height) = starts[first, 0], patches[first, 0]
    return crop(example._replace(truth=example.truth.replace(ignore=ignore)), x, y, width, height)
