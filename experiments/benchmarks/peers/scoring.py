"""pycocotools' side of COCO scoring: from its own structures in memory to the twelve figures."""

import contextlib
import importlib.metadata
from collections.abc import Callable

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from experiments.benchmarks import inputs

VERSION = f"pycocotools {importlib.metadata.version('pycocotools')}"


def _rows(boxes: np.ndarray, labels: np.ndarray) -> list[dict]:
    flat = boxes.reshape(-1, 4).astype(float)
    sized = np.hstack([flat[:, :2], flat[:, 2:] - flat[:, :2]]).tolist()
    return [
        dict(image_id=i // labels.shape[1], category_id=int(label), bbox=box)
        for i, (box, label) in enumerate(zip(sized, labels.flat, strict=True))
    ]


def score(images: int) -> Callable[[], np.ndarray]:
    boxes, labels, found, guesses, scores = inputs.coco_results(images)
    truth = COCO()
    truth.dataset = dict(
        info={},
        images=[dict(id=i) for i in range(images)],
        categories=[dict(id=i) for i in range(80)],
        annotations=[
            row | dict(id=id, area=row["bbox"][2] * row["bbox"][3], iscrowd=0)
            for id, row in enumerate(_rows(boxes, labels), 1)
        ],
    )
    pairs = zip(_rows(found, guesses), scores.ravel().tolist(), strict=True)
    results = [row | dict(score=value) for row, value in pairs]

    def run() -> np.ndarray:
        with contextlib.redirect_stdout(None):
            truth.createIndex()
            evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        return evaluation.stats

    return run
