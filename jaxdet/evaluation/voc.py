"""Pascal VOC's average precision (Everingham et al., 2010)."""

from collections.abc import Sequence

import numpy as np

from jaxdet.evaluation.coco import envelope
from jaxdet.structs import Instances

_FALSE, _TRUE, _DROPPED = 0, 1, -1


def _judge(truth: Instances, found: Instances, iou_threshold: float) -> np.ndarray:
    """A verdict per detection. Each looks only at the object of its class that it overlaps most."""
    verdicts = np.full(len(found.labels), _FALSE)
    if len(truth.labels) == 0:
        return verdicts
    objects, difficult = truth.boxes.astype(np.float64), truth.ignored()
    taken = np.zeros(len(objects), bool)
    areas = (objects[:, 2:] - objects[:, :2]).prod(1)
    for row in np.argsort(-found.scores, kind="stable"):
        box = found.boxes[row].astype(np.float64)
        sides = np.minimum(objects[:, 2:], box[2:]) - np.maximum(objects[:, :2], box[:2])
        shared = sides.clip(0).prod(1)
        union = np.maximum(areas + (box[2:] - box[:2]).prod() - shared, 1e-12)
        iou = np.where(truth.labels == found.labels[row], shared / union, -1)
        best = iou.argmax()
        if iou[best] >= iou_threshold:
            verdicts[row] = _DROPPED if difficult[best] else _FALSE if taken[best] else _TRUE
            taken[best] = True
    return verdicts


def _average_precision(hits: np.ndarray, objects: int, eleven_point: bool) -> float:
    """From whether each detection, best first, is true."""
    if not eleven_point:
        return float(envelope(hits)[hits].sum() / objects)
    # In whole numbers: a recall of 3/10 is below 3 * 0.1 in floating point.
    reached = np.searchsorted(10 * np.cumsum(hits), np.arange(11) * objects)
    return float(np.append(envelope(hits), 0)[reached].mean())


def voc_scores(
    truths: Sequence[Instances],
    detections: Sequence[Instances],
    class_names: Sequence[str],
    *,
    iou_threshold: float = 0.5,
    eleven_point: bool = False,
    weighted: bool = False,
) -> dict[str, float]:
    """`AP` and `AP/CLASS`. Ignore regions count as difficult objects.

    `AP` is the mean over the classes that have objects or, if `weighted`, that of their pooled
    detections.
    """
    verdicts = np.concatenate(
        [_judge(*pair, iou_threshold) for pair in zip(truths, detections, strict=True)]
    )
    order = np.argsort(-np.concatenate([found.scores for found in detections]), kind="stable")
    order = order[verdicts[order] != _DROPPED]
    hits = verdicts[order] == _TRUE
    labels = np.concatenate([found.labels for found in detections])[order]
    objects = np.bincount(
        np.concatenate([truth.labels[~truth.ignored()] for truth in truths]),
        minlength=len(class_names),
    )
    per_class = {
        f"AP/{class_names[label]}": _average_precision(
            hits[labels == label], objects[label], eleven_point
        )
        for label in np.flatnonzero(objects).tolist()
    }
    if not per_class:
        return {}
    if weighted:
        pooled = _average_precision(hits[objects[labels] > 0], objects.sum(), eleven_point)
        return {"AP": pooled, **per_class}
    return {"AP": float(np.mean(list(per_class.values()))), **per_class}
