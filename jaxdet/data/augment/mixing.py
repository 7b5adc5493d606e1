"""Augmentations that make one example of several."""

import cv2
import numpy as np
from numpy.random import Generator

from jaxdet.data.augment.context import Context
from jaxdet.data.augment.measures import Range, size_of
from jaxdet.data.dataset import Example
from jaxdet.data.geometry import crop
from jaxdet.data.placement import resize
from jaxdet.parts import Fraction, Positive
from jaxdet.structs import Instances


def _together(truths: list[Instances]) -> Instances:
    return Instances.joined([truth.replace(ignore=truth.ignored(), areas=None) for truth in truths])


def mosaic(
    example: Example,
    rng: Generator,
    context: Context,
    *,
    probability: Fraction = 1.0,
    scales: Range = (0.5, 1.0),
    min_visible: Fraction = 0.25,
) -> Example:
    """Four images that meet at a random point (Bochkovskiy et al., 2020), at the first one's size.

    Each is shrunk to a share of that size drawn from `scales`, and its quarter is cut anywhere.
    """
    size = size_of(example)
    if rng.random() >= probability or size.min() < 2:
        return example
    meeting = (size * rng.uniform(0.3, 0.7, 2)).round().astype(int).clip(1, size - 1)
    pieces = [example, *(context.draw() for _ in range(3))]
    image, truths = np.empty_like(example.image), []
    for piece, far in zip(pieces, rng.permutation([(0, 0), (0, 1), (1, 0), (1, 1)]), strict=True):
        (x, y), quarter = meeting * far, np.where(far, size - meeting, meeting)
        own = size_of(piece)
        zoom = rng.uniform(min(scales), max(scales)) * size.max() / own.max()
        width, height = shrunk = np.maximum(1, (zoom * own).round()).astype(int)
        left, top = (rng.random(2) * (shrunk - quarter)).round().astype(int)
        piece = resize(piece, (height, width), "stretch")
        cut = crop(piece, left, top, quarter[0], quarter[1], min_visible)
        image[y : y + quarter[1], x : x + quarter[0]] = cut.image
        truths.append(cut.truth.moved(x, y))
    return Example(example.name, image, _together(truths))


def mixup(
    example: Example,
    rng: Generator,
    context: Context,
    *,
    probability: Fraction = 0.5,
    alpha: Positive = 32.0,
) -> Example:
    """Blend with another image, by a weight from Beta(`alpha`, `alpha`), and keep all objects.

    They all count in full, so the default keeps the weight near a half.
    """
    if rng.random() >= probability:
        return example
    other = resize(context.draw(), example.image.shape[:2], "letterbox")
    weight = rng.beta(alpha, alpha)
    image = cv2.addWeighted(example.image, weight, other.image, 1 - weight, 0)
    return Example(example.name, image, _together([example.truth, other.truth]))
