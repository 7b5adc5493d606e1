"""The TF Object Detection API's changes of colour, and its kinds of noise."""

from typing import Annotated

import cv2
import numpy as np
import pydantic
from numpy.random import Generator

from jaxdet.data.augment.color import as_levels
from jaxdet.data.dataset import Example
from jaxdet.parts import Count, Fraction, Natural, NonNegative

Factors = tuple[NonNegative, NonNegative]  # The least and the greatest.
Quality = Annotated[int, pydantic.Field(ge=0, le=100)]
_LEVELS = np.arange(256.0)


def _looked_up(example: Example, table: np.ndarray) -> Example:
    """`table` has 256 rows, of one level or of one for each channel."""
    return example._replace(image=cv2.LUT(example.image, as_levels(table)[None]))


def brightness(example: Example, rng: Generator, *, shift: NonNegative = 0.2) -> Example:
    """Add up to this share of white, or take it away."""
    return _looked_up(example, _LEVELS + 255 * rng.uniform(-shift, shift))


def contrast(example: Example, rng: Generator, *, factors: Factors = (0.8, 1.25)) -> Example:
    """Scale each channel about its own mean."""
    mean = np.array(cv2.mean(example.image)[:3])
    return _looked_up(example, mean + rng.uniform(*factors) * (_LEVELS[:, None] - mean))


def gamma(
    example: Example, rng: Generator, *, powers: Factors = (0.8, 1.25), gain: NonNegative = 1.0
) -> Example:
    return _looked_up(example, 255 * gain * (_LEVELS / 255) ** rng.uniform(*powers))


def _in_hsv(example: Example, turn: float, factor: float) -> Example:
    hsv = cv2.cvtColor(example.image.astype(np.float32), cv2.COLOR_RGB2HSV)
    hsv[..., 0] = (hsv[..., 0] + 360 * turn) % 360
    hsv[..., 1] = np.minimum(factor * hsv[..., 1], 1)
    return example._replace(image=as_levels(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)))


def hue(example: Example, rng: Generator, *, shift: Fraction = 0.02) -> Example:
    """Turn it by up to this share of the circle, either way."""
    return _in_hsv(example, rng.uniform(-shift, shift), 1)


def saturation(example: Example, rng: Generator, *, factors: Factors = (0.8, 1.25)) -> Example:
    return _in_hsv(example, 0, rng.uniform(*factors))


def speckle(example: Example, rng: Generator, *, factors: Factors = (0.9, 1.1)) -> Example:
    """Scale every value by a factor of its own."""
    shares = rng.random(example.image.shape, np.float32)
    scaled = example.image * (factors[0] + (factors[1] - factors[0]) * shares)
    return example._replace(image=as_levels(scaled))


def black_patches(
    example: Example,
    rng: Generator,
    *,
    count: Natural = 10,
    probability: Fraction = 0.5,
    size: Fraction = 0.1,
) -> Example:
    """So many squares, each with that probability, of a share of the shorter side."""
    image, shape = example.image.copy(), np.array(example.image.shape[:2])
    side, corners = int(size * shape.min()), rng.random((rng.binomial(count, probability), 2))
    for y, x in (corners * (1 - size) * shape).astype(int):
        image[y : y + side, x : x + side] = 0
    return example._replace(image=image)


def noise_patch(
    example: Example,
    rng: Generator,
    *,
    sizes: tuple[Count, Count] = (1, 250),
    deviations: Factors = (0.0, 1.0),
    skip: Fraction = 0.0,
) -> Example:
    """Patch Gaussian (Lopes et al., 2019). A deviation is a share of white."""
    if rng.random() < skip:
        return example
    image, side = example.image.copy(), int(rng.uniform(*sizes))
    y, x = rng.integers(image.shape[:2]) - side // 2
    patch = image[max(y, 0) : y + side, max(x, 0) : x + side]
    patch[:] = as_levels(rng.normal(patch, 255 * rng.uniform(*deviations)))
    return example._replace(image=image)


def jpeg(
    example: Example,
    rng: Generator,
    *,
    qualities: tuple[Quality, Quality] = (0, 100),
    skip: Fraction = 0.0,
) -> Example:
    """Compress it, and read it back."""
    if rng.random() < skip:
        return example
    options = [cv2.IMWRITE_JPEG_QUALITY, int(rng.uniform(*qualities))]
    encoded = cv2.imencode(".jpg", example.image[..., ::-1], options)[1]
    return example._replace(image=np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB)))
