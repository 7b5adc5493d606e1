"""Dividing a crowded image into pieces that score the same, since COCO compares all pairs."""

from collections.abc import Iterator

import numpy as np

from jaxdet.structs import Instances

_PIECE = 256  # Boxes.
_NEAR = 0.49  # Just under COCO's least IoU, so that rounding parts no pair that could match.


def near_pairs(
    objects: np.ndarray, found: np.ndarray, least: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows of the boxes of an object and a detection with an IoU of `least` or more, and that.

    It sweeps from left to right, so each detection meets only the objects in its own strip.
    """
    objects, found = objects.astype(np.float64), found.astype(np.float64)
    order, pairs = np.argsort(found[:, 0]), [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    for rows in (order[start : start + _PIECE] for start in range(0, len(order), _PIECE)):
        left, right = found[rows, 0].min(), found[rows, 2].max()
        strip = np.flatnonzero((objects[:, 2] > left) & (objects[:, 0] < right))
        a, b = objects[strip].T[:, :, None], found[rows].T[:, None]
        shared = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0).prod(0)
        union = (a[2:] - a[:2]).prod(0) + (b[2:] - b[:2]).prod(0) - shared
        near = np.nonzero((shared > 0) & (shared >= least * union))
        pairs.append((strip[near[0]], rows[near[1]], shared[near] / union[near]))
    first, second, ious = map(np.concatenate, zip(*pairs, strict=True))
    return first, second, ious


def pieces(truth: Instances, found: Instances) -> Iterator[tuple[Instances, Instances]]:
    """No object is parted from a detection that could match it. Every piece has all the crowds."""
    objects, crowds = truth.take(~truth.ignored()), truth.take(truth.ignored())
    count, total = len(objects.labels), len(objects.labels) + len(found.labels)
    if count * len(found.labels) <= _PIECE**2:
        yield truth, found
        return
    from scipy import sparse  # It is slow to import, and few datasets need it.

    first, second, _ = near_pairs(objects.boxes, found.boxes, _NEAR)
    links = sparse.coo_array((np.ones(len(first)), (first, count + second)), (total, total))
    _, groups = sparse.csgraph.connected_components(links, directed=False)
    piece = (np.bincount(groups).cumsum() // _PIECE)[groups]
    for number in np.unique(piece):
        own = Instances.joined([objects.take(piece[:count] == number), crowds])
        yield own, found.take(piece[count:] == number)
