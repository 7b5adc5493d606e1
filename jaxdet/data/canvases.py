"""The size that an image is scaled to, and the few padded sizes that batches come in."""

import math

import numpy as np
from ml_collections import ConfigDict
from numpy.typing import ArrayLike

from jaxdet.data.dataset import Dataset
from jaxdet.data.images import Size
from jaxdet.data.placement import Placement
from jaxdet.data.tiles import tile_size

_MULTIPLE = 32  # The coarsest stride of a backbone.


def _scale(original: Size, data: ConfigDict) -> float:
    return min(min(data.size) / min(original), max(data.size) / max(original))


def _round_up(side: float, multiple: int = _MULTIPLE) -> int:
    return multiple * math.ceil(side / multiple)


def canvas_for(original: Size, data: ConfigDict, pad_to: int = 0) -> Size:
    """It follows from the image's own size, and so never from the rest of its batch.

    Under `shorter_side` the longer side is padded to one of `data.buckets` lengths or, with
    `pad_to`, each side to a multiple of that.
    """
    if data.resize != "shorter_side":
        return data.size
    if not data.buckets:
        return extent(data)
    resized = placement(original, data, extent(data)).resized
    if pad_to:
        return _round_up(resized[0], pad_to), _round_up(resized[1], pad_to)
    short, long, count = min(data.size), max(data.size), data.buckets
    lengths = (long - (long - short) * k / max(count - 1, 1) for k in reversed(range(count)))
    length = next(side for side in map(_round_up, lengths) if side >= max(resized))
    return (length, _round_up(short)) if resized[0] > resized[1] else (_round_up(short), length)


def extent(data: ConfigDict) -> Size:
    """The least size that holds every canvas."""
    side = _round_up(max(data.size)) if data.buckets else max(data.size)
    return (side, side) if data.resize == "shorter_side" else data.size


def multiscale(data: ConfigDict) -> list[Size]:
    """The canvases that multi-scale training draws from, smallest first. Empty: it is off."""
    settings = data.multiscale
    if not (settings.sides or settings.factors):
        return []
    shape = np.ones(2) if settings.sides else np.divide(data.size, max(data.size))
    ends = np.divide(settings.sides or np.multiply(settings.factors, max(data.size)), _MULTIPLE)
    least, most = np.floor(ends + 0.5).clip(1).astype(int)
    cells = np.floor(np.arange(least, most + 1)[:, None] * shape + 0.5).clip(1).astype(int)
    return [(height, width) for height, width in (_MULTIPLE * cells).tolist()]


def scaled(data: ConfigDict, factor: float) -> ConfigDict:
    """With `size` times a factor, in multiples of 32."""
    if factor == 1:
        return data
    size = tuple(_MULTIPLE * max(1, round(side * factor / _MULTIPLE)) for side in data.size)
    return ConfigDict({**data, "size": size})


def drawn(config: ConfigDict, step: int) -> Size | None:
    """The canvas of a step, counted from 0, under multi-scale training."""
    settings, steps = config.data.multiscale, config.train.steps
    if not (sizes := multiscale(config.data)):
        return None
    if steps - step <= max(settings.final_steps, settings.final_share * steps):
        return sizes[-1] if settings.final == "largest" else config.data.size
    rng = np.random.default_rng([config.seed, step // settings.every])
    return sizes[rng.integers(len(sizes))]


def placement(original: Size, data: ConfigDict, canvas: Size | None = None) -> Placement:
    """On a canvas that is too small for it, an image is shrunk to fit."""
    scale = _scale(original, data) if data.resize == "shorter_side" else 0
    canvas = canvas or canvas_for(original, data)
    return Placement.of(original, canvas, data.resize, data.resample, scale)._replace(
        fill=data.fill
    )


def windows(dataset: Dataset, data: ConfigDict) -> np.ndarray:
    """`[n, 2]`: the size of each image or, where the config trains on tiles, of its tiles."""
    return np.minimum(dataset.sizes, tile_size(data) or dataset.sizes)


def grouped(sizes: ArrayLike, data: ConfigDict, pad_to: int = 0) -> dict[Size, np.ndarray]:
    """For each canvas, the places in a list of image sizes that take it, in order."""
    sizes = np.reshape(sizes, (-1, 2))
    if data.resize != "shorter_side" and len(sizes):
        return {data.size: np.arange(len(sizes))}
    distinct, which = np.unique(sizes, axis=0, return_inverse=True)
    each = np.array([canvas_for((h, w), data, pad_to) for h, w in distinct.tolist()])[which]
    return {
        (height, width): np.flatnonzero((each == (height, width)).all(1))
        for height, width in np.unique(each, axis=0).tolist()
    }
