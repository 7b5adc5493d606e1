"""Augmentations: pure functions of an example and a generator. Resizing comes after them all."""

import math
from typing import Annotated

import cv2
import numpy as np
import pydantic

from jaxdet.data.dataset import Example
from jaxdet.data.geometry import crop, mean_color
from jaxdet.parts import Fraction, Parts, Positive

Generator = np.random.Generator
AtLeastOne = Annotated[float, pydantic.Field(ge=1)]

_RGB_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])


def _flip(example: Example, axis: int) -> Example:
    truth, ends = example.truth, [1 - axis, 3 - axis]
    boxes = truth.boxes.copy()
    boxes[:, ends] = example.image.shape[axis] - truth.boxes[:, ends[::-1]]
    masks = None if truth.masks is None else np.flip(truth.masks, 1 + axis)
    return Example(
        example.name, cv2.flip(example.image, axis), truth.replace(boxes=boxes, masks=masks)
    )


def flip(
    example: Example, rng: Generator, *, horizontal: Fraction = 0.5, vertical: Fraction = 0.0
) -> Example:
    """Mirror each way with its own probability."""
    for axis, probability in enumerate((vertical, horizontal)):
        if rng.random() < probability:
            example = _flip(example, axis)
    return example


def color_jitter(
    example: Example,
    rng: Generator,
    *,
    brightness: Fraction = 0.2,
    contrast: Fraction = 0.2,
    saturation: Fraction = 0.2,
    hue: Fraction = 0.02,
) -> Example:
    """Scale the first three by 1 plus or minus their amount; turn the hue by a share of the circle.

    All four are linear in YIQ, so they take one pass over the pixels.
    """
    gain, spread, chroma = 1 + rng.uniform(-1, 1, 3) * (brightness, contrast, saturation)
    angle = 2 * math.pi * rng.uniform(-hue, hue)
    cos, sin = chroma * math.cos(angle), chroma * math.sin(angle)
    colour = np.linalg.solve(
        _RGB_TO_YIQ, np.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]]) @ _RGB_TO_YIQ
    )
    grey = _RGB_TO_YIQ[0] @ mean_color(example.image)
    matrix = gain * np.column_stack([spread * colour, np.full(3, (1 - spread) * grey)])
    return example._replace(image=cv2.transform(example.image, matrix))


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
    scale = math.exp(rng.uniform(*np.log(sorted(scales))))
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
    for _ in range(50):
        patch = np.ceil(size * rng.uniform(min_scale, 1, 2)).astype(int)
        start = rng.integers(0, size - patch, endpoint=True)
        shared = (
            (np.minimum(objects[:, 2:], start + patch) - np.maximum(objects[:, :2], start))
            .clip(0)
            .prod(1)
        )
        iou = shared / ((objects[:, 2:] - objects[:, :2]).prod(1) + patch.prod() - shared)
        inside = ((centers > start) & (centers < start + patch)).all(1)
        if patch.max() <= max_aspect * patch.min() and (inside & (iou >= min_ious[choice])).any():
            ignore = example.truth.ignored().copy()
            ignore[~ignore] = ~inside
            marked = example._replace(truth=example.truth.replace(ignore=ignore))
            return crop(marked, start[0], start[1], patch[0], patch[1])
    return example


AUGMENTATIONS = Parts(
    flip=flip,
    color_jitter=color_jitter,
    scale_jitter=scale_jitter,
    zoom_out=zoom_out,
    ssd_crop=ssd_crop,
)
