"""jaxdet's side of COCO scoring: from arrays in memory to the twelve figures."""

from collections.abc import Callable

import numpy as np

from experiments.benchmarks import inputs
from jaxdet import Instances, evaluation
from jaxdet.evaluation.coco import figures

VERSION = "jaxdet"


def score(images: int) -> Callable[[], list]:
    boxes, labels, *found = inputs.coco_results(images)
    truths = [Instances(b, c, np.ones(len(c), bool)) for b, c in zip(boxes, labels, strict=True)]
    detections = [Instances(b, c, np.ones(len(c), bool), s) for b, c, s in zip(*found, strict=True)]
    names, (precisions, recalls) = list(map(str, range(80))), figures()

    def run() -> list[float]:
        scores = evaluation.score(truths, detections, names)
        return [scores.get(key, -1) for key in precisions + recalls]  # The peer's -1 is undefined.

    return run
