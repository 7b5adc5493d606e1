"""Covering a large image with overlapping tiles."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from jaxdet.data.images import Size


class Tile(NamedTuple):
    window: tuple[int, int, int, int]  # x, y, width and height.
    core: tuple[float, float, float, float]  # The box in which it owns the objects' centres.

    def cut(self, image: np.ndarray) -> np.ndarray:
        x, y, width, height = self.window
        return image[y : y + height, x : x + width]


def tile_size(data: ConfigDict) -> int:
    """That of the tiles which the config trains on. 0: it trains on whole images."""
    return next((part["size"] for part in data.augment if part["name"] == "random_tile"), 0)


class Tiling(NamedTuple):
    """The arguments of `cover` in scoring and prediction."""

    size: Size | None = None
    overlap: float = 0.25

    @classmethod
    def of(cls, config: ConfigDict) -> "Tiling":
        """Those of `eval.tile` have the shape of the network's input, so none is distorted."""
        height, width = config.data.size
        side, overlap = config.eval.tile, config.eval.tile_overlap
        if not side:
            trained = tile_size(config.data)
            return cls((trained, trained) if trained else None, overlap)
        scale = 1 if side == "native" else side / max(height, width)
        return cls((max(1, round(scale * height)), max(1, round(scale * width))), overlap)


def _along(length: int, tile: int, overlap: float) -> list[tuple[int, int, float, float]]:
    """Each tile's start and length, and the two ends of its core."""
    if tile >= length:
        return [(0, length, -math.inf, math.inf)]
    count = 1 + math.ceil((length - tile) / (tile * (1 - overlap)))
    starts = np.linspace(0, length - tile, count).round().astype(int).tolist()
    borders = [-math.inf, *((a + b + tile) / 2 for a, b in itertools.pairwise(starts)), math.inf]
    return [(start, tile, borders[k], borders[k + 1]) for k, start in enumerate(starts)]


def cover(size: Size, tile: Size | None, overlap: float = 0.25) -> list[Tile]:
    """Without a `tile`, the one tile is the image.

    An object up to the share `overlap` of a tile is whole in the tile that owns it.
    """
    return [
        Tile((x, y, width, height), (left, top, right, bottom))
        for y, height, top, bottom in _along(size[0], (tile or size)[0], overlap)
        for x, width, left, right in _along(size[1], (tile or size)[1], overlap)
    ]
