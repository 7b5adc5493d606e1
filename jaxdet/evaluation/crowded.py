"""Dividing a crowded image into pieces that score the same, since COCO compares all pairs."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from jaxdet.structs import Instances

_PIECE = 256  # Boxes.
_NEAR = 0.49  # Just under COCO's least IoU, so that rounding parts no pair that could match.


def _near_pairs(objects: Instances, found: Instances) -> tuple[np.ndarray, np.ndarray]:
    """Sweeps from left to right, so each detection meets only the objects in its own strip."""
    order, pairs = np.argsort(found.boxes[:, 0]), [np.zeros((0, 2), int)]
    for rows in (order[start : start + _PIECE] for start in range(0, len(order), _PIECE)):
        left, right = found.boxes[rows, 0].min(), found.boxes[rows, 2].max()
        strip = np.flatnonzero((objects.boxes[:, 2] > left) & (objects.boxes[:, 0] < right))
        a, b = objects.boxes[strip].T[:, :, None], found.boxes[rows].T[:, None]
        shared = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0).prod(0)
        union = (a[2:] - a[:2]).prod(0) + (b[2:] - b[:2]).prod(0) - shared
        ours, theirs = np.nonzero(shared > _NEAR * union)
        pairs.append(np.column_stack([strip[ours], rows[theirs]]))
    first, second = np.concatenate(pairs).T
    return first, second


def pieces(truth: Instances, found: Instances) -> Iterator[tuple[Instances, Instances]]:
    """No object is parted from a detection that could match it. Every piece has all the crowds."""
    objects, crowds = truth.take(~truth.ignored()), truth.take(truth.ignored())
    count, total = len(objects.labels), len(objects.labels) + len(found.labels)
    if count * len(found.labels) <= _PIECE**2:
        yield truth, found
        return
    first, second = _near_pairs(objects, found)
    links = sparse.coo_array((np.ones(len(first)), (first, count + second)), (total, total))
    _, groups = sparse.csgraph.connected_components(links, directed=False)
    piece = (np.bincount(groups).cumsum() // _PIECE)[groups]
    for number in np.unique(piece):
        own = Instances.joined([objects.take(piece[:count] == number), crowds])
        yield own, found.take(piece[count:] == number)
