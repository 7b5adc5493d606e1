"""Figures at a threshold on the score, at an IoU of 0.5: precision, recall, F1 and confusion."""

import collections
from typing import NamedTuple

import numpy as np

from jaxdet.evaluation.coco import IOUS
from jaxdet.evaluation.crowded import near_pairs
from jaxdet.evaluation.verdicts import Verdicts, by_class

NOTHING = -1  # In a confusion, in place of a label.


class Point(NamedTuple):
    threshold: float
    precision: float
    recall: float
    f1: float


class Curve(NamedTuple):
    """A point for each distinct score, from the highest down."""

    thresholds: np.ndarray
    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, objects: int) -> "Curve":
        rows = rows[rows["counts"][:, 0]]
        ends = np.flatnonzero(np.diff(rows["score"], append=-np.inf))  # No threshold parts a tie.
        hits, kept = np.cumsum(rows["hits"][:, 0])[ends], ends + 1
        return cls(rows["score"][ends], hits / kept, hits / objects, 2 * hits / (kept + objects))

    def at(self, threshold: float) -> Point:
        """Precision is undefined where nothing is kept."""
        if not (count := (self.thresholds >= threshold).sum()):
            return Point(threshold, np.nan, 0.0, 0.0)
        return Point(threshold, *(float(values[count - 1]) for values in self[1:]))

    def best(self) -> Point:
        """Its threshold is the roundest that keeps the same detections, so it can be typed."""
        if not self.f1.any():
            return Point(np.nan, np.nan, 0.0, 0.0)
        place = self.f1.argmax()
        last, below = np.append(self.thresholds, 0)[place : place + 2].tolist()
        rounded = (float(np.floor(last * 10**digits) / 10**digits) for digits in range(2, 9))
        return self.at(next((x for x in rounded if np.float32(x) > below), last))


def curves(verdicts: Verdicts) -> dict[int, Curve]:
    """By label, for the classes that have objects."""
    each = zip(
        by_class(verdicts.detections["label"], verdicts.classes),
        verdicts.object_counts(),
        strict=True,
    )
    return {
        label: Curve.of(verdicts.detections[rows], count)
        for label, (rows, count) in enumerate(each)
        if count
    }


def mistakes(verdicts: Verdicts, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """Which detections are kept and wrong, and which objects are left unfound."""
    rows, finders = verdicts.detections, verdicts.objects["detection"]
    kept = rows["score"] >= threshold
    return kept & rows["counts"][:, 0] & ~rows["hits"][:, 0], ~np.append(kept, False)[finders]


def confusion(verdicts: Verdicts, threshold: float) -> collections.Counter[tuple[int, int]]:
    """Counts by true and detected label. Each object and each kept detection counts once.

    The diagonal holds the true detections. What they leave is paired across classes, best first.
    """
    wrong, unfound = mistakes(verdicts, threshold)
    rows, objects = verdicts.detections[wrong], verdicts.objects[unfound]
    pairs = [(label, label) for label in verdicts.objects["label"][~unfound].tolist()]
    images = (by_class(table["image"], verdicts.images) for table in (rows, objects))
    for ours, theirs in ((rows[a], objects[b]) for a, b in zip(*images, strict=True)):
        free_rows, free_objects = (dict(enumerate(x["label"].tolist())) for x in (ours, theirs))
        others, own, ious = near_pairs(theirs["box"], ours["box"], IOUS[0])
        for row, other in np.column_stack([own, others])[np.lexsort((-ious, own))].tolist():
            if row in free_rows and other in free_objects:
                pairs.append((free_objects.pop(other), free_rows.pop(row)))
        pairs += [(NOTHING, label) for label in free_rows.values()]
        pairs += [(label, NOTHING) for label in free_objects.values()]
    return collections.Counter(pairs)
