"""How far COCO's AP would move on another draw of as many images (Efron, 1979)."""

from typing import NamedTuple

import numpy as np

from jaxdet.evaluation.coco import IOUS, RECALLS
from jaxdet.evaluation.verdicts import Verdicts, by_class

DRAWS, LEVEL = 1000, 0.95
_ELEMENTS = 2**22  # Of draws by rows, at a time.


class Interval(NamedTuple):
    value: float
    low: float
    high: float


def _weighted_ap(rows: np.ndarray, objects: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`[draws, thresholds]`, for one class. `weights` says how often a draw has each image."""
    own, result = weights[:, rows["image"]], np.zeros((len(weights), len(IOUS)))
    seen = own.cumsum(1)
    for level, (hits, counts) in enumerate(zip(rows["hits"].T, rows["counts"].T, strict=True)):
        # Precision peaks only at true detections, so the others need no column.
        excused = np.pad(own[:, ~counts].cumsum(1), [(0, 0), (1, 0)])[:, np.cumsum(~counts)[hits]]
        found = own[:, hits].cumsum(1)
        precision = found / np.maximum(seen[:, hits] - excused, 1)
        envelope = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
        reached = np.searchsorted(RECALLS, found / np.maximum(objects, 1)[:, None], "right")
        result[:, level] = (envelope * np.diff(reached, prepend=0)).sum(1) / len(RECALLS)
    return result


def weighted_scores(verdicts: Verdicts, weights: np.ndarray) -> dict[str, np.ndarray]:
    """Those of each row of `weights`, as if its images were repeated so often.

    As in COCO, a class with no object in a draw has no part in its mean.
    """
    totals, classes = np.zeros((len(weights), len(IOUS))), np.zeros(len(weights))
    tables = verdicts.detections, verdicts.objects
    for ours, theirs in zip(*(by_class(x["label"], verdicts.classes) for x in tables), strict=True):
        size = max(1, _ELEMENTS // (1 + len(ours) + len(theirs)))
        for start in range(0, len(weights) if len(theirs) else 0, size):
            part = slice(start, start + size)
            objects = weights[part, verdicts.objects["image"][theirs]].sum(1)
            totals[part] += _weighted_ap(verdicts.detections[ours], objects, weights[part])
            classes[part] += objects > 0
    means = totals / np.where(classes, classes, np.nan)[:, None]
    return {"AP": means.mean(1), "AP50": means[:, 0]}


def resampled(verdicts: Verdicts, seed: int = 0) -> dict[str, np.ndarray]:
    """The split's own scores, then those of `DRAWS` draws, which depend only on its size."""
    rng, count = np.random.default_rng(seed), verdicts.images
    weights = np.ones((1 + DRAWS, count), np.int8)
    for draw in weights[1:]:
        draw[:] = np.bincount(rng.integers(count, size=count), minlength=count)
    return weighted_scores(verdicts, weights)


def interval(scores: np.ndarray) -> Interval:
    """The percentile interval, of what `resampled` gives or of a difference between two such."""
    low, high = np.nanquantile(scores[1:], [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    return Interval(float(scores[0]), float(low), float(high))
