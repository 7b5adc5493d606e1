"""Covering a large image with overlapping tiles, and putting their detections together."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from ml_collections import ConfigDict

from jaxdet.data.images import Size
from jaxdet.structs import Instances

_OVERLAP = 0.25  # At least. An object up to this share of a tile is whole in the tile that owns it.
_SEAM = 0.02  # Of a tile: how far two tiles may differ on where an object's centre is.


class Tile(NamedTuple):
    window: tuple[int, int, int, int]  # x, y, width and height.
    core: tuple[float, float, float, float]  # The box in which it owns the objects' centres.

    def cut(self, image: np.ndarray) -> np.ndarray:
        x, y, width, height = self.window
        return image[y : y + height, x : x + width]


def tile_size(data: ConfigDict) -> int:
    """That of the tiles which the config trains on. 0: it trains on whole images."""
    return next((part["size"] for part in data.augment if part["name"] == "random_tile"), 0)


def _along(length: int, tile: int) -> list[tuple[int, int, float, float]]:
    """Each tile's start and length, and the two ends of its core."""
    if not 0 < tile < length:
        return [(0, length, -math.inf, math.inf)]
    count = 1 + math.ceil((length - tile) / (tile * (1 - _OVERLAP)))
    starts = np.linspace(0, length - tile, count).round().astype(int).tolist()
    borders = [-math.inf, *((a + b + tile) / 2 for a, b in itertools.pairwise(starts)), math.inf]
    return [(start, tile, *borders[k : k + 2]) for k, start in enumerate(starts)]  # type: ignore[misc]


def cover(size: Size, tile: int) -> list[Tile]:
    """With a `tile` of 0, the one tile is the image."""
    return [
        Tile((x, y, width, height), (left, top, right, bottom))
        for y, height, top, bottom in _along(size[0], tile)
        for x, width, left, right in _along(size[1], tile)
    ]


def merge(tiles: Sequence[Tile], detections: Sequence[Instances]) -> Instances:
    """From detections in each tile's pixels to those of the image, best first.

    Each tile answers for the objects centred in its core. On a seam both answer, and NMS decides.
    """
    if len(tiles) == 1:
        return detections[0]
    parts, depths, seam = [], [], _SEAM * max(tiles[0].window[2:])
    for tile, found in zip(tiles, detections, strict=True):
        found = found.moved(*tile.window[:2])
        centres = (found.boxes[:, :2] + found.boxes[:, 2:]) / 2
        depth = np.minimum(centres - tile.core[:2], tile.core[2:] - centres).min(1)
        parts.append(found.take(depth > -seam))
        depths.append(depth[depth > -seam])
    found, keep = Instances.joined(parts), np.concatenate(depths) >= 3 * seam
    # Only neighbours can repeat one another, so the work is linear in the number of tiles.
    owners = np.repeat(np.arange(len(tiles)), list(map(len, depths)))
    columns = sum(tile.window[1] == 0 for tile in tiles)
    doubtful, lost = np.flatnonzero(~keep), []
    for first in range(len(tiles)):
        square = first + np.array([0, 1, columns, columns + 1])
        spans = np.searchsorted(owners[doubtful], np.column_stack([square, square + 1]))
        rows = np.unique(np.concatenate([doubtful[start:end] for start, end in spans]))
        boxes = np.hstack([found.boxes[rows, :2], found.boxes[rows, 2:] - found.boxes[rows, :2]])
        kept = cv2.dnn.NMSBoxesBatched(
            boxes.tolist(), found.scores[rows].tolist(), found.labels[rows].tolist(), 0, 0.6
        )
        lost += np.delete(rows, np.array(kept, int)).tolist()
    order = np.argsort(-found.scores, kind="stable")
    return found.take(order[~np.isin(order, lost)])
