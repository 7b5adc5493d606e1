"""Putting the detections of an image's tiles together."""

import collections
import itertools
from collections.abc import Sequence

import cv2
import numpy as np

from jaxdet.data.geometry import cut_masks
from jaxdet.data.tiles import Tile
from jaxdet.evaluation.crowded import near_pairs
from jaxdet.structs import Instances

_SEAM = 0.02  # Of a tile: how far two tiles may differ on where a centre or a side is.
_SAME = 0.6  # The IoU, within what two tiles both show, from which their boxes are of one object.
_CREDIBLE = 0.3  # A box extends another only if it has this share of its score.


def _own(tile: Tile, found: Instances) -> tuple[Instances, np.ndarray]:
    """Those centred in its core or on its seams; and which of their sides an inner edge cuts."""
    x, y, width, height = tile.window
    found = found.moved(x, y)
    centres, seam = (found.boxes[:, :2] + found.boxes[:, 2:]) / 2, _SEAM * max(width, height)
    found = found.take(np.minimum(centres - tile.core[:2], tile.core[2:] - centres).min(1) > -seam)
    at_edge = abs(found.boxes - (x, y, x + width, y + height)) < seam
    return found, at_edge & np.isfinite(tile.core)


def _repeats(tiles: Sequence[Tile], parts: Sequence[Instances]) -> dict[int, list[int]]:
    """For a row of all the parts, those of neighbouring tiles that are of the same object."""
    starts = np.cumsum([0, *(len(part.labels) for part in parts)])
    repeats = collections.defaultdict(list)
    columns = sum(tile.window[1] == 0 for tile in tiles)
    # Tiles come row by row, so these steps lead to the right and to the three below.
    for a, step in itertools.product(range(len(tiles)), {1, columns - 1, columns, columns + 1}):
        if a < (b := a + step) < len(tiles):
            windows = np.array([tiles[a].window, tiles[b].window])
            low, high = windows[:, :2].max(0), (windows[:, :2] + windows[:, 2:]).min(0)
            shown = [parts[k].boxes.clip(np.tile(low, 2), np.tile(high, 2)) for k in (a, b)]
            first, second, _ = near_pairs(shown[0], shown[1], _SAME)
            alike = parts[a].labels[first] == parts[b].labels[second]
            for i, j in (np.column_stack([first, second])[alike] + starts[[a, b]]).tolist():
                repeats[i].append(j)
                repeats[j].append(i)
    return repeats


def _grown(
    row: int, found: Instances, cut: np.ndarray, repeats: dict[int, list[int]], seen: set[int]
) -> tuple[np.ndarray, list[int]]:
    """Its box with its cut sides extended, and the rows that make that up.

    It and all its repeats are added to `seen`.
    """
    box, pieces = found.boxes[row].copy(), [row]
    seen.add(row)
    for piece in pieces:  # The list grows on the way.
        for other in repeats.get(piece, ()):
            if other in seen:
                continue
            seen.add(other)
            if cut[piece].any() and found.scores[other] > _CREDIBLE * found.scores[row]:
                both = np.stack([box, found.boxes[other]])
                box = np.where(cut[piece], [*both.min(0)[:2], *both.max(0)[2:]], box)
                pieces.append(other)
    return box, pieces


def stitch(tiles: Sequence[Tile], detections: Sequence[Instances]) -> Instances:
    """From detections in each tile's pixels to those of the image, best first.

    Each tile answers for the objects centred in its core. Where neighbours both answer for one, on
    a seam or because an edge cuts it, the better box stays, and grows over what was cut off.
    """
    if len(tiles) == 1:
        return detections[0]
    parts, cuts = zip(*map(_own, tiles, detections), strict=True)
    found, cut, repeats = Instances.joined(parts), np.concatenate(cuts), _repeats(tiles, parts)
    seen, stays = set[int](), []
    for row in np.argsort(-found.scores, kind="stable").tolist():
        if row in seen:
            continue
        stays.append(row)
        box, pieces = _grown(row, found, cut, repeats, seen)
        if found.masks is not None and pieces[1:]:
            whole = np.tile(box, (len(pieces), 1))
            masks = cut_masks(found.masks[pieces], found.boxes[pieces], whole, cv2.BORDER_CONSTANT)
            found.masks[row] = masks.max(0)
        found.boxes[row] = box
    return found.take(np.array(stays, int))
