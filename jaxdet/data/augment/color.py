"""Augmentations that change only the colours."""

import math

import cv2
import numpy as np
from numpy.random import Generator

from jaxdet.data.dataset import Example
from jaxdet.data.geometry import mean_color
from jaxdet.parts import Fraction

_RGB_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])


def as_levels(values: np.ndarray) -> np.ndarray:
    return values.round().clip(0, 255).astype(np.uint8)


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


def hsv(
    example: Example,
    rng: Generator,
    *,
    hue: Fraction = 0.015,
    saturation: Fraction = 0.7,
    value: Fraction = 0.4,
) -> Example:
    """Turn the hue by a share of the circle; scale the others by 1 plus or minus their amount."""
    turn, *gains = rng.uniform(-1, 1, 3) * (hue, saturation, value)
    levels = np.arange(256)
    # OpenCV's 8-bit hue counts to 180.
    columns = [(levels + round(180 * turn)) % 180, *((1 + gain) * levels for gain in gains)]
    table = as_levels(np.stack(columns, -1))
    changed = cv2.LUT(cv2.cvtColor(example.image, cv2.COLOR_RGB2HSV), table[None])
    return example._replace(image=cv2.cvtColor(changed, cv2.COLOR_HSV2RGB))


def greyscale(example: Example, rng: Generator, *, probability: Fraction = 0.1) -> Example:
    if rng.random() >= probability:
        return example
    grey = cv2.cvtColor(example.image, cv2.COLOR_RGB2GRAY)
    return example._replace(image=cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB))
