"""COCO's twelve figures, and AP per class, computed by hotcoco."""

import itertools
import re
from collections.abc import Mapping, Sequence

import hotcoco
import numpy as np

from jaxdet.structs import Instances


def _limits(limit: int) -> list[int]:
    return sorted({1, 10, 100, limit})


def figures(limit: int = 100) -> tuple[list[str], list[str]]:
    """The keys of precision and of recall. A raised limit adds the recall at that limit."""
    recalls = [f"AR{count}" for count in _limits(limit)]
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
    evaluation.params.maxDets = _limits(limit)
    evaluation.evaluate()
    evaluation.accumulate()
    assert evaluation.eval is not None
    # Axes: IoU threshold, (recall point,) class, size range, detection limit. -1 is undefined.
    precision, recall = (np.asarray(evaluation.eval[key]) for key in ("precision", "recall"))
    overall = precision[..., 0, -1]
    cells = [
        overall,
        overall[0],
        overall[5],
        *(precision[..., size, -1] for size in (1, 2, 3)),
        *(recall[..., 0, place] for place in range(recall.shape[-1])),
        *(recall[..., size, -1] for size in (1, 2, 3)),
    ]
    named = dict(zip(itertools.chain(*figures(limit)), cells, strict=True))
    for place, name in enumerate(class_names[id - 1] for id in present):
        named |= {f"AP/{name}": overall[..., place], f"AP50/{name}": overall[0, :, place]}
    return {key: float(c[c > -1].mean()) for key, c in named.items() if (c > -1).any()}
