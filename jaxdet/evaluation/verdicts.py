"""What became of every detection and every object of a split, in two flat tables.

Matching is COCO's. The kinds of error are those of TIDE (Bolya et al., 2020), at an IoU of 0.5.
"""

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import hotcoco
import numpy as np

from jaxdet.conventions import ANY_CLASS
from jaxdet.evaluation.coco import IOUS, best_of_each_class
from jaxdet.evaluation.crowded import near_pairs
from jaxdet.structs import Instances

BACKGROUND_IOU = 0.1


class Kind(enum.IntEnum):
    TRUE = 0
    CLASS = 1  # On an object of another class.
    LOCALISATION = 2  # Of its object's class, with an IoU from 0.1 to 0.5.
    BOTH = 3  # As loose as that, and of another class.
    DUPLICATE = 4  # On an object that a better detection has.
    BACKGROUND = 5  # On nothing.
    MISSED = 6  # An object that no detection is meant for.


_BOX = [("image", "i4"), ("label", "i4"), ("box", "4f4")]
OBJECT = np.dtype([*_BOX, ("detection", "i4")])  # The one that it has at 0.5, or -1.
DETECTION = np.dtype(
    [
        *_BOX,
        ("score", "f4"),
        ("hits", "?", len(IOUS)),
        ("counts", "?", len(IOUS)),  # False: it is no hit, but lies in an ignore region.
        ("in_region", "f4"),  # The largest share of it that does.
        ("kind", "i1"),
        ("object", "i4"),  # The one that it found or, by its kind, is meant for; or -1.
    ]
)


class Verdicts(NamedTuple):
    detections: np.ndarray  # Of `DETECTION`, best first.
    objects: np.ndarray  # Of `OBJECT`. Ignore regions are not among them.
    images: int
    classes: int

    def object_counts(self) -> np.ndarray:
        return np.bincount(self.objects["label"], minlength=self.classes)


def by_class(labels: np.ndarray, classes: int) -> Iterator[np.ndarray]:
    """The rows of each class, in their order."""
    order = np.argsort(labels, kind="stable")
    return iter(np.split(order, np.searchsorted(labels[order], range(1, classes))))


def _in_regions(regions: Instances, found: Instances) -> np.ndarray:
    """The largest share of each detection that lies in an ignore region for its class."""
    if not (len(regions.labels) and len(found.labels)):
        return np.zeros(len(found.labels))
    ours, theirs = (
        np.hstack([b[:, :2], b[:, 2:] - b[:, :2]])
        for b in (found.boxes.astype(float), regions.boxes.astype(float))
    )
    shares = np.array(hotcoco.mask.iou(ours, theirs, [True] * len(theirs)))
    applies = (regions.labels == found.labels[:, None]) | (regions.labels == ANY_CLASS)
    return (shares * applies).max(1)


def _judge(truth: Instances, found: Instances) -> tuple[np.ndarray, np.ndarray]:
    """Of one image, whose detections come best first."""
    real = truth.take(~truth.ignored())
    objects, rows = np.zeros(len(real.labels), OBJECT), np.zeros(len(found.labels), DETECTION)
    objects["label"], objects["box"], objects["detection"] = real.labels, real.boxes, -1
    rows["label"], rows["box"], rows["score"] = found.labels, found.boxes, found.scores
    rows["kind"], rows["object"] = Kind.BACKGROUND, -1

    theirs, ours, ious = near_pairs(real.boxes, found.boxes, BACKGROUND_IOU)
    order = np.lexsort((-theirs, -ious, ours))  # Each detection's objects, the nearest first.
    theirs, ours, ious = theirs[order], ours[order], ious[order]
    alike, tight = real.labels[theirs] == found.labels[ours], ious >= IOUS[0]

    def mark(kind: Kind, pairs: np.ndarray) -> np.ndarray:
        """Each detection, by its nearest of those pairs."""
        first = np.flatnonzero(pairs)[np.unique(ours[pairs], return_index=True)[1]]
        rows["kind"][ours[first]], rows["object"][ours[first]] = kind, theirs[first]
        return first

    # A later kind overrules an earlier one.
    mark(Kind.BOTH, ious > BACKGROUND_IOU)
    own = mark(Kind.DUPLICATE, alike)
    mark(Kind.CLASS, ~alike & tight)
    mark(Kind.LOCALISATION, np.isin(np.arange(len(ious)), own) & ~tight)

    # Bit k says that a detection or an object is taken at the kth threshold.
    has, is_had = [0] * len(rows), [0] * len(objects)
    reached = (1 << np.searchsorted(IOUS, ious, "right")) - 1
    for row, other, bits in np.column_stack([ours, theirs, reached])[alike & tight].tolist():
        free = bits & ~has[row] & ~is_had[other]
        has[row], is_had[other] = has[row] | free, is_had[other] | free
        if free & 1:
            rows["kind"][row], rows["object"][row], objects["detection"][other] = 0, other, row
    rows["hits"] = np.array(has, int)[:, None] >> np.arange(len(IOUS)) & 1
    rows["in_region"] = shares = _in_regions(truth.take(truth.ignored()), found)
    rows["counts"] = rows["hits"] | (shares[:, None] < IOUS)
    return rows, objects


def judge(
    truths: Sequence[Instances], detections: Sequence[Instances], classes: int, limit: int = 100
) -> Verdicts:
    """From unpadded rows. `limit` detections count, per image and class."""
    parts, rows_before, objects_before = [], 0, 0
    for image, (truth, found) in enumerate(zip(truths, detections, strict=True)):
        found = best_of_each_class(found, limit)
        rows, objects = _judge(truth, found.take(np.argsort(-found.scores, kind="stable")))
        rows["image"] = objects["image"] = image
        rows["object"][rows["object"] >= 0] += objects_before
        objects["detection"][objects["detection"] >= 0] += rows_before
        rows_before, objects_before = rows_before + len(rows), objects_before + len(objects)
        parts.append((rows, objects))
    rows, objects = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(-rows["score"], kind="stable")
    objects["detection"] = np.append(np.argsort(order), -1)[objects["detection"]]
    return Verdicts(rows[order], objects, len(truths), classes)
