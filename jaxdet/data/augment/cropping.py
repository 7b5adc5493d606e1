"""Augmentations that cut a window of the image, or lay it on a larger canvas."""

import math
from typing import Annotated

import numpy as np
import pydantic
from numpy.random import Generator

from jaxdet.data.augment.measures import Range, areas, real_boxes, shared_areas, size_of
from jaxdet.data.dataset import Example
from jaxdet.data.geometry import crop
from jaxdet.parts import Fraction

AtLeastOne = Annotated[float, pydantic.Field(ge=1)]


def _log_uniform(rng: Generator, ends: tuple[float, float]) -> float:
    return math.exp(rng.uniform(*np.log(sorted(ends))))


def _with_aspect(size: np.ndarray, ratio: float) -> np.ndarray:
    """The width that gives the ratio at this height, and the height that does at this width."""
    return np.round(size[::-1] * (ratio, 1 / ratio)).astype(int)


def _laid_anywhere(example: Example, rng: Generator, canvas: np.ndarray) -> Example:
    x, y = -rng.integers(0, canvas - size_of(example), endpoint=True)
    return crop(example, x, y, canvas[0], canvas[1])


def crop_to_aspect(
    example: Example,
    rng: Generator,
    *,
    aspect: Range = (1.0, 1.0),
    min_visible: Fraction = 0.25,
) -> Example:
    """The largest window whose width over height is drawn from `aspect`, at a random place."""
    size = size_of(example)
    window = _with_aspect(size, _log_uniform(rng, aspect)).clip(1, size)
    x, y = rng.integers(0, size - window, endpoint=True)
    return crop(example, x, y, window[0], window[1], min_visible)


def pad_to_aspect(example: Example, rng: Generator, *, aspect: Range = (1.0, 1.0)) -> Example:
    """The least canvas whose width over height is drawn from `aspect`, with the image anywhere."""
    size = size_of(example)
    canvas = np.maximum(size, _with_aspect(size, _log_uniform(rng, aspect)))
    return _laid_anywhere(example, rng, canvas)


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
    whole = size_of(example)
    window, objects = np.minimum(whole, size), real_boxes(example)
    corner = rng.random(2) * (whole - window + 1)
    if len(objects) and rng.random() < on_objects:
        corner = rng.choice(objects).reshape(2, 2).mean(0) - rng.random(2) * window
    x, y = corner.clip(0, whole - window).astype(int)
    return crop(example, x, y, window[0], window[1], min_visible)


def scale_jitter(
    example: Example,
    rng: Generator,
    *,
    scales: Range = (0.75, 1.33),
    aspect: AtLeastOne = 1.0,
    shift: Annotated[float, pydantic.Field(ge=0, le=0.5)] = 0.1,
    min_visible: Fraction = 0.25,
) -> Example:
    """Zoom by a factor drawn from `scales`, through a window at a random place.

    The window's shape changes by up to `aspect`, and it may move past its free range by `shift` of
    its size. What it leaves uncovered is filled.
    """
    scale = _log_uniform(rng, scales)
    squeeze = aspect ** rng.uniform(-0.5, 0.5)
    size = size_of(example)
    window = np.maximum(1, np.round(size / scale * (squeeze, 1 / squeeze))).astype(int)
    corner = rng.random(2) * (size - window)
    corner += rng.uniform(-shift, shift, 2) * np.minimum(size, window)
    x, y = np.clip(corner.astype(int), 1 - window, size - 1)
    return crop(example, x, y, window[0], window[1], min_visible)


def zoom_out(
    example: Example, rng: Generator, *, probability: Fraction = 0.5, max_ratio: AtLeastOne = 4.0
) -> Example:
    """SSD's expansion: the image at a random place on a canvas up to `max_ratio` times as wide."""
    if rng.random() >= probability:
        return example
    canvas = (size_of(example) * rng.uniform(1, max_ratio)).astype(int)
    return _laid_anywhere(example, rng, canvas)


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
    objects = real_boxes(example)
    if choice == len(min_ious) or len(objects) == 0:
        return example
    size, centers = size_of(example), (objects[:, :2] + objects[:, 2:]) / 2
    patches = np.ceil(size * rng.uniform(min_scale, 1, (50, 1, 2))).astype(int)  # Fifty tries.
    starts = rng.integers(0, size - patches, endpoint=True)
    ends = starts + patches
    shared = shared_areas(objects, np.hstack([starts[:, 0], ends[:, 0]]))
    iou = shared / (areas(objects) + patches.prod(2) - shared)
    inside = ((centers > starts) & (centers < ends)).all(2)
    shapely = patches.max(2) <= max_aspect * patches.min(2)
    if not (good := (shapely & inside & (iou >= min_ious[choice])).any(1)).any():
        return example
    first, ignore = good.argmax(), example.truth.ignored().copy()
    ignore[~ignore] = ~inside[first]
    (x, y), (width, height) = starts[first, 0], patches[first, 0]
    return crop(example._replace(truth=example.truth.replace(ignore=ignore)), x, y, width, height)
