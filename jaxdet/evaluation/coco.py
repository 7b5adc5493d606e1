"""COCO's twelve figures, and AP per class, computed by hotcoco."""

import re
from collections.abc import Mapping, Sequence

import hotcoco
import numpy as np

from jaxdet.evaluation.crowded import pieces
from jaxdet.structs import Instances

PROPOSAL_COUNTS = (10, 100, 300, 1000)
IOUS, RECALLS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)


def figures(limit: int = 100) -> tuple[list[str], list[str]]:
    """The keys of precision and of recall. A raised limit adds the recall at that limit."""
    recalls = [f"AR{count}" for count in sorted({1, 10, 100, limit})]
    return ["AP", "AP50", "AP75", "APs", "APm", "APl"], [*recalls, "ARs", "ARm", "ARl"]


def limit_of(scores: Mapping[str, float]) -> int:
    """The limit with which they were computed."""
    return max((int(key[2:]) for key in scores if re.fullmatch(r"AR\d+", key)), default=100)


def _columns(images: Sequence[Instances]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Image ids, `[x, y, w, h]` boxes and category ids. Ids count from 1."""
    ids = np.repeat(1 + np.arange(len(images)), [len(rows.labels) for rows in images])
    boxes = np.concatenate([rows.boxes for rows in images], dtype=np.float64)
    boxes[:, 2:] -= boxes[:, :2]
    return ids, boxes, 1 + np.concatenate([rows.labels for rows in images])


def _areas(truth: Instances) -> np.ndarray:
    if truth.areas is not None:
        return truth.areas
    return np.subtract(truth.boxes[:, 2:], truth.boxes[:, :2], dtype=np.float64).prod(1)


def coco_scores(
    truths: Sequence[Instances],
    detections: Sequence[Instances],
    class_names: Sequence[str],
    limit: int = 100,
) -> dict[str, float]:
    """Ignore regions count as crowds. `limit` detections count, per image and class."""
    scores = _scores(
        truths, [best_of_each_class(found, 100) for found in detections], class_names, [1, 10, 100]
    )
    if limit > 100:
        pairs = zip(truths, (best_of_each_class(found, limit) for found in detections), strict=True)
        truths, detections = zip(*(piece for pair in pairs for piece in pieces(*pair)), strict=True)
        scores |= _scores(truths, detections, class_names, [limit])
    return scores


def best_of_each_class(found: Instances, limit: int) -> Instances:
    if len(found.labels) <= limit:
        return found
    order = np.lexsort((-found.scores, found.labels))
    ranks = np.arange(len(order)) - np.searchsorted(found.labels[order], found.labels[order])
    return found.take(np.sort(order[ranks < limit]))


def proposal_scores(
    truths: Sequence[Instances], detections: Sequence[Instances], class_names: Sequence[str]
) -> dict[str, float]:
    """Recall of objects of any class, by so many boxes an image: over COCO's IoUs, and at 0.5."""
    truths, detections = (
        [rows.replace(labels=np.zeros_like(rows.labels)) for rows in images]
        for images in (truths, detections)
    )
    _, recall, _ = _curves(truths, detections, class_names, list(PROPOSAL_COUNTS))
    return {
        f"{name}{count}": float(cell[..., 0, place].mean())
        for name, cell in {"AR": recall, "R50@": recall[0]}.items()
        for place, count in enumerate(PROPOSAL_COUNTS)
    }


def _scores(
    truths: Sequence[Instances],
    detections: Sequence[Instances],
    class_names: Sequence[str],
    limits: list[int],
) -> dict[str, float]:
    precision, recall, names = _curves(truths, detections, class_names, limits)
    return summary(precision[..., -1], recall, limits, names)


def _curves(
    truths: Sequence[Instances],
    detections: Sequence[Instances],
    class_names: Sequence[str],
    limits: list[int],
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Precision and recall, and the classes that they cover."""
    ids, boxes, categories = _columns(truths)
    present = np.unique(categories).tolist()  # Every class costs memory, and only these score.
    annotated = hotcoco.COCO.from_arrays(
        [{"id": 1 + i, "width": 0, "height": 0} for i in range(len(truths))],
        [{"id": id, "name": class_names[id - 1]} for id in present],
        ids,
        categories,
        boxes,
        area=np.concatenate([_areas(truth) for truth in truths]),
        iscrowd=np.concatenate([truth.ignored() for truth in truths]),
    )
    ids, boxes, categories = _columns(detections)
    scores = np.concatenate([found.scores for found in detections])
    rows = np.column_stack([ids, boxes, scores, categories])[np.isin(categories, present)]
    evaluation = hotcoco.COCOeval(annotated, annotated.load_res(rows), "bbox")
    evaluation.params.maxDets = limits
    evaluation.evaluate()
    evaluation.accumulate()
    assert evaluation.eval is not None
    precision, recall = (np.asarray(evaluation.eval[key]) for key in ("precision", "recall"))
    return precision, recall, [class_names[id - 1] for id in present]


def envelope(hits: np.ndarray) -> np.ndarray:
    """The best precision at or after each detection, from whether each, best first, is true."""
    precision = np.cumsum(hits) / np.arange(1, len(hits) + 1)
    return np.maximum.accumulate(precision[::-1])[::-1]


def precisions(hits: np.ndarray, objects: int, recalls: np.ndarray = RECALLS) -> np.ndarray:
    """The envelope of one class at each of the recalls; 0 at those that it never reaches."""
    return np.append(envelope(hits), 0)[np.searchsorted(np.cumsum(hits) / objects, recalls)]


def summary(
    precision: np.ndarray, recall: np.ndarray, limits: Sequence[int], class_names: Sequence[str]
) -> dict[str, float]:
    """From `[IoU, recall point, class, size]` and `[IoU, class, size, limit]`. -1 is undefined."""
    overall, sizes = precision[..., 0], dict(s=1, m=2, l=3)
    cells = {"AP": overall, "AP50": overall[0], "AP75": overall[5]}
    cells |= {f"AP{name}": precision[..., size] for name, size in sizes.items()}
    cells |= {f"AR{limit}": recall[..., 0, place] for place, limit in enumerate(limits)}
    cells |= {f"AR{name}": recall[..., size, -1] for name, size in sizes.items()}
    for place, name in enumerate(class_names):
        cells |= {f"AP/{name}": overall[..., place], f"AP50/{name}": overall[0, :, place]}
    return {key: float(c[c > -1].mean()) for key, c in cells.items() if (c > -1).any()}
