"""COCO's twelve figures, and AP per class, computed by hotcoco."""

from collections.abc import Sequence

import hotcoco
import numpy as np

from jaxdet.structs import Instances

FIGURES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")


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
    truths: Sequence[Instances], detections: Sequence[Instances], class_names: Sequence[str]
) -> dict[str, float]:
    """Ignore regions count as crowds."""
    ids, boxes, categories = _columns(truths)
    annotated = hotcoco.COCO.from_arrays(
        [{"id": 1 + i, "width": 0, "height": 0} for i in range(len(truths))],
        [{"id": 1 + i, "name": name} for i, name in enumerate(class_names)],
        ids,
        categories,
        boxes,
        area=np.concatenate([_areas(truth) for truth in truths]),
        iscrowd=np.concatenate([truth.ignored() for truth in truths]),
    )
    ids, boxes, categories = _columns(detections)
    scores = np.concatenate([found.scores for found in detections])
    results = annotated.load_res(np.column_stack([ids, boxes, scores, categories]))
    evaluation = hotcoco.COCOeval(annotated, results, "bbox")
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
        *(recall[..., 0, limit] for limit in (0, 1, 2)),
        *(recall[..., size, -1] for size in (1, 2, 3)),
    ]
    figures = dict(zip(FIGURES, cells, strict=True))
    for label, name in enumerate(class_names):
        figures |= {f"AP/{name}": overall[..., label], f"AP50/{name}": overall[0, :, label]}
    return {key: float(c[c > -1].mean()) for key, c in figures.items() if (c > -1).any()}
