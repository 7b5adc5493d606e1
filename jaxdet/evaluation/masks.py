"""COCO's figures for masks, gathered image by image.

Libraries want every mask of a split at once. Here an image's masks are matched and forgotten, and
only a verdict stays for each detection.
"""

import collections
from collections.abc import Sequence
from typing import Any

import hotcoco
import numpy as np

from jaxdet.conventions import ANY_CLASS
from jaxdet.evaluation.coco import IOUS, RECALLS, precisions, summary
from jaxdet.structs import Instances

PREFIX = "mask/"
Rle = dict[str, Any]  # COCO's run lengths.

_SIZES = np.array([[0, 1e10], [0, 32**2], [32**2, 96**2], [96**2, 1e10]])  # All, then s, m and l.
_FALSE, _TRUE, _DROPPED = 0, 1, -1
_ROWS = 256  # Detections whose overlaps are held at once.


def _outside(areas: np.ndarray) -> np.ndarray:
    """`[sizes, n]`."""
    return (areas < _SIZES[:, :1]) | (areas > _SIZES[:, 1:])


def _judge(found: list[Rle], true: list[Rle], crowd: np.ndarray, ignored: np.ndarray) -> np.ndarray:
    """`[detections, thresholds, sizes]`, for one class's detections, best first.

    Each takes the free object that it overlaps most or, failing that, an ignored one.
    """
    missed = np.where(_outside(np.array(hotcoco.mask.area(found))), _DROPPED, _FALSE)
    verdicts = np.repeat(missed.T[:, None].astype(np.int8), len(IOUS), 1)
    taken = np.zeros((len(IOUS), len(_SIZES), len(true)), bool)
    for start in range(0, len(found) if true else 0, _ROWS):
        overlaps = np.array(hotcoco.mask.iou(found[start : start + _ROWS], true, crowd.tolist()))
        for row in np.flatnonzero(overlaps.max(1) >= IOUS[0]):
            near = np.flatnonzero(overlaps[row] >= IOUS[0])[::-1]  # The last of a tie wins.
            free = (overlaps[row, near] >= IOUS[:, None, None]) & ~taken[..., near]
            counted = free & ~ignored[:, near]
            offers = np.where(counted.any(-1, keepdims=True), counted, free) * overlaps[row, near]
            threshold, size = np.nonzero(free.any(-1))
            best = near[offers.argmax(-1)[threshold, size]]
            verdicts[start + row, threshold, size] = np.where(ignored[size, best], _DROPPED, _TRUE)
            taken[threshold, size, best] = ~crowd[best]
    return verdicts


class MaskScores:
    """`limit` detections count, per image and class."""

    def __init__(self, class_names: Sequence[str], limit: int = 100) -> None:
        self._class_names, self._limits = class_names, sorted({1, 10, 100, limit})
        self._objects = np.zeros((len(class_names), len(_SIZES)), int)
        self._row = np.dtype(
            [("image", "i4"), ("rank", "i4"), ("score", "f4"), ("verdict", "i1", (10, 4))]
        )
        self._rows = collections.defaultdict[int, bytearray](bytearray)  # By class.

    def add(
        self,
        image: int,
        truth: Instances,
        true: Sequence[Rle],
        found: Instances,
        masks: Sequence[Rle],
    ) -> None:
        """Unpadded rows with their masks, and true areas. A tie goes to the lower image."""
        crowd = truth.ignored()
        ignored = crowd | _outside(truth.areas)
        np.add.at(self._objects, truth.labels[~crowd], ~ignored.T[~crowd])
        order = np.argsort(-found.scores, kind="stable")
        for label in np.unique(found.labels).tolist():
            ours = order[found.labels[order] == label][: self._limits[-1]]
            theirs = np.flatnonzero(np.isin(truth.labels, (label, ANY_CLASS)))
            rows = np.zeros(len(ours), self._row)
            rows["image"], rows["rank"], rows["score"] = image, range(len(ours)), found.scores[ours]
            pair = [masks[i] for i in ours], [true[i] for i in theirs.tolist()]
            rows["verdict"] = _judge(*pair, crowd[theirs], ignored[:, theirs])
            self._rows[label] += rows.tobytes()

    def verdicts(self) -> list[Any]:
        """All that has been added, for another to absorb."""
        return [self._objects, [[label, bytes(rows)] for label, rows in self._rows.items()]]

    def absorb(self, verdicts: list[Any]) -> None:
        self._objects += verdicts[0]
        for label, rows in verdicts[1]:
            self._rows[label] += rows

    def scores(self) -> dict[str, float]:
        present = np.flatnonzero(self._objects[:, 0]).tolist()
        precision = np.full((len(IOUS), len(RECALLS), len(present), len(_SIZES)), -1.0)
        recall = np.full((len(IOUS), len(present), len(_SIZES), len(self._limits)), -1.0)
        for place, label in enumerate(present):
            rows = np.frombuffer(self._rows[label], self._row)
            rows = rows[np.lexsort((rows["rank"], rows["image"], -rows["score"]))]
            for size in np.flatnonzero(self._objects[label]):
                verdicts, objects = rows["verdict"][..., size], self._objects[label, size]
                precision[:, :, place, size] = [
                    precisions(v[v != _DROPPED], objects) for v in verdicts.T
                ]
                for i, limit in enumerate(self._limits):
                    hits = (verdicts[rows["rank"] < limit] == _TRUE).sum(0)
                    recall[:, place, size, i] = hits / objects
        names = [self._class_names[label] for label in present]
        figures = summary(precision, recall, self._limits, names)
        return {PREFIX + key: value for key, value in figures.items()}
