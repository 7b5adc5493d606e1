"""Darknet's augmentations, under the names of its cfg keys."""

from typing import Annotated

import cv2
import numpy as np
import pydantic
from numpy.random import Generator

from jaxdet.data.augment.context import Context
from jaxdet.data.augment.measures import size_of
from jaxdet.data.dataset import Example
from jaxdet.data.geometry import GREY, crop
from jaxdet.data.placement import resize
from jaxdet.parts import Fraction, NonNegative, Positive

Jitter = Annotated[float, pydantic.Field(ge=0, lt=1)]


def jitter(example: Example, rng: Generator, context: Context, *, amount: Jitter = 0.2) -> Example:
    """Change each side by up to `amount`, and lay the image anywhere on the network's grey canvas.

    As in pjreddie's Darknet, its longer side spans the canvas.
    """
    canvas = np.array(context.canvas[::-1])
    size = size_of(example) * (1 + rng.uniform(-amount, amount, 2))
    size *= canvas[size.argmax()] / size.max()
    x, y = (rng.random(2) * (canvas - size)).astype(int)
    width, height = np.maximum(1, size.round().astype(int))
    placed = resize(example, (height, width), "stretch")
    return crop(placed, -x, -y, canvas[0], canvas[1], fill=GREY)


def jitter_borders(
    example: Example, rng: Generator, *, amount: Jitter = 0.2, resize: Positive = 1.0
) -> Example:
    """Move each border by up to `amount` of the size, as YOLOv1 and AlexeyAB's Darknet do.

    `resize` also zooms by up to that factor either way or, under 1, only out.
    """
    size, zoom = size_of(example), max(resize, 1 / resize)
    inward = rng.uniform(-amount, amount, (2, 2))
    inward += rng.uniform(1 - zoom, 1 - 1 / max(resize, 1), (2, 1)) / 2
    near, far = (inward * size).astype(int)
    x, y = np.minimum(near, size - 1)
    width, height = np.maximum(size - far - (x, y), 1 - np.minimum((x, y), 0))
    return crop(example, x, y, width, height)


def distorted(image: np.ndarray, turn: float, saturation: float, exposure: float) -> np.ndarray:
    """Nothing is clipped until the end, so a colour that is too bright fades to white."""
    hsv = cv2.cvtColor(image.astype(np.float32), cv2.COLOR_RGB2HSV)
    change = [[1, 0, 0, 360 * (turn % 1)], [0, saturation, 0, 0], [0, 0, exposure, 0]]
    rgb = cv2.cvtColor(cv2.transform(hsv, np.array(change)), cv2.COLOR_HSV2RGB)
    return cv2.convertScaleAbs(np.maximum(rgb, 0))


def distort(
    example: Example,
    rng: Generator,
    *,
    hue: Fraction = 0.1,
    saturation: NonNegative = 1.5,
    exposure: NonNegative = 1.5,
) -> Example:
    """Turn the hue by a share of the circle; multiply or divide the others by up to so much."""
    factors = (1 + rng.random(2) * (saturation - 1, exposure - 1)) ** rng.choice([-1, 1], 2)
    return example._replace(image=distorted(example.image, rng.uniform(-hue, hue), *factors))
