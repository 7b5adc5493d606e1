"""The TF Object Detection API's crops, pads and changes of scale."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import cv2
import numpy as np
import pydantic
from numpy.random import Generator

from jaxdet.data.augment.measures import Range, areas, real_boxes, shared_areas
from jaxdet.data.dataset import Example
from jaxdet.data.geometry import crop, cut_masks
from jaxdet.data.placement import resize
from jaxdet.parts import Count, Fraction, Natural, OneOrMany, Positive, Settings

Color = tuple[float, float, float] | tuple[()]  # Empty: the image's mean.
Sides = tuple[Positive, Positive]  # Height, then width.
_BLACK = (0.0, 0.0, 0.0)
_TRIES = 100


class CropSettings(Settings):
    covered: Fraction = 1.0  # The share of some object's box that the window must hold.
    aspect: Range = (0.75, 1.33)
    area: tuple[Fraction, Fraction] = (0.1, 1.0)
    min_visible: Fraction = 0.3  # An object that keeps less of its box is dropped.
    skip: Fraction = 0.0  # The probability of no crop.
    pad: tuple[Sides, Sides] | tuple[()] = ()  # Then padded to between these shares of the image.
    fill: Color = ()


_Crop = Annotated[Any, pydantic.BeforeValidator(lambda x: CropSettings(**x).model_dump())]


def _coverage(boxes: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """`[windows, boxes]`: the share of each box that each window holds."""
    return shared_areas(boxes, windows) / areas(boxes).clip(1e-9)


def covering_window(
    size: tuple[int, ...], boxes: np.ndarray, rng: Generator, settings: Mapping[str, Any]
) -> np.ndarray:
    """The first of some tries that meets the settings, or else the whole image.

    As in TensorFlow's `sample_distorted_bounding_box`, a height is drawn evenly, and not an area.
    """
    (height, width), whole = size, np.array([[0, 0, size[1], size[0]]], np.float32)
    aspect = rng.uniform(min(settings["aspect"]), max(settings["aspect"]), _TRIES)
    least, most = np.multiply(sorted(settings["area"]), height * width)
    tallest = np.minimum(np.rint(np.sqrt(most / aspect)), (width + 0.5 - 1e-6) // aspect)
    tallest = tallest.clip(max=height)
    h = rng.integers(np.minimum(np.rint(np.sqrt(least / aspect)), tallest), tallest + 1)
    h += h * np.rint(h * aspect) < least
    h -= h * np.rint(h * aspect) > most
    sides = np.stack([np.rint(h * aspect), h], 1)
    corners = np.floor(rng.random((_TRIES, 2)) * ((width, height) - sides))
    windows = np.hstack([corners, corners + sides]).astype(np.float32)
    good = ((sides >= 1) & (sides <= (width, height))).all(1)
    good &= (least <= sides.prod(1)) & (sides.prod(1) <= most)
    good &= _coverage(boxes if len(boxes) else whole, windows).max(1) >= settings["covered"]
    return windows[good.argmax()] if good.any() else whole[0]


def _padded(example: Example, rng: Generator, least: Any, most: Any, fill: Color) -> Example:
    size = np.array(example.image.shape[:2])
    most = np.maximum(most, size).astype(int)
    least = np.clip(least, size, most).astype(int)
    canvas = rng.integers(least, np.maximum(most, least + 1))
    y, x = -rng.integers(0, np.maximum(canvas - size, 1))
    return crop(example, x, y, canvas[1], canvas[0], fill=fill)


def covering_crop(
    example: Example,
    rng: Generator,
    *,
    choices: Annotated[tuple[_Crop, ...], pydantic.Field(min_length=1), OneOrMany] = ({},),
) -> Example:
    """A window that holds enough of some object, by one of the `choices` of `CropSettings`."""
    settings, size = choices[rng.integers(len(choices))], example.image.shape[:2]
    if rng.random() >= settings["skip"]:
        truth = example.truth
        window = covering_window(size, real_boxes(example), rng, settings)
        kept = _coverage(truth.boxes, window[None])[0] >= settings["min_visible"]
        x1, y1, x2, y2 = window.astype(int)
        example = example._replace(truth=truth.take(kept | truth.ignored()))
        example = crop(example, x1, y1, x2 - x1, y2 - y1)
    if not settings["pad"]:
        return example
    least, most = np.multiply(settings["pad"], size)
    return _padded(example, rng, least, most, settings["fill"])


def pad(
    example: Example,
    rng: Generator,
    *,
    least: tuple[Natural, Natural] = (0, 0),
    most: tuple[Natural, Natural] = (0, 0),
    by: tuple[Natural, Natural] = (0, 0),
    fill: Color = (),
) -> Example:
    """The image anywhere on a canvas whose height and width lie from `least` to `most`.

    Without `most`, it is larger than the image by up to `by` or, without that, by its own size.
    """
    size = np.array(example.image.shape[:2])
    largest = most if any(most) else size + (by if any(by) else size)
    return _padded(example, rng, least, largest, fill)


def square_crop(
    example: Example,
    rng: Generator,
    *,
    scales: Range = (0.6, 1.3),
    count: Count = 8,
    border: Natural = 128,
) -> Example:
    """CenterNet's: a square of one of `count` shares of the longer side, off the image's border."""
    size = example.image.shape[1::-1]
    side = max(2, int(rng.choice(np.linspace(*scales, count)) * max(size)))
    # The border is halved until it leaves room between its two sides.
    margins = [border >> max(0, math.ceil(math.log2(max(2 * border, 1) / n))) for n in size]
    x, y = (rng.integers(m, n - m + 1) - side // 2 for m, n in zip(margins, size, strict=True))
    return crop(example, x, y, side, side, fill=_BLACK)


def rescale(example: Example, rng: Generator, *, scales: Range = (0.5, 2.0)) -> Example:
    """Resize by a random factor. The network's own resizing follows, so only the detail changes."""
    height, width = (rng.uniform(*scales) * np.array(example.image.shape[:2])).astype(int).clip(1)
    return resize(example, (height, width), "stretch")


def large_scale_jitter(
    example: Example,
    rng: Generator,
    *,
    scales: Range = (0.1, 2.0),
    size: Count = 512,
) -> Example:
    """EfficientDet's: the longer side is scaled to a share of `size`, and a square is cut of it."""
    shape = np.array(example.image.shape[:2])
    scaled = (rng.uniform(*scales) * size * shape / shape.max()).astype(int).clip(1)
    y, x = (rng.random(2) * (scaled - size).clip(0)).astype(int)
    example = resize(example, (scaled[0], scaled[1]), "stretch")
    return crop(example, x, y, size, size, fill=_BLACK)


def jitter_boxes(
    example: Example,
    rng: Generator,
    *,
    growth: tuple[Annotated[float, pydantic.Field(gt=-1)], float] = (-0.05, 0.05),
) -> Example:
    """Move each edge of each box from its centre, by a share of its distance from it."""
    boxes, masks = example.truth.boxes, example.truth.masks
    moved = boxes + rng.uniform(*growth, boxes.shape) * (boxes - boxes[:, [2, 3, 0, 1]]) / 2
    moved = moved.clip(0, example.image.shape[1::-1] * 2).astype(np.float32)
    if masks is not None:  # They stay on their objects.
        masks = cut_masks(masks, boxes, moved, cv2.BORDER_CONSTANT)
    return example._replace(truth=example.truth.replace(boxes=moved, masks=masks))
