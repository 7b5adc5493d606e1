"""OpenCV 4's side of the races on Darknet's files, with its DNN module."""

from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

VERSION = f"OpenCV {cv2.__version__}"


def detect(cfg: str, image: str, size: list[int], threshold: float) -> Callable[[], list]:
    model = cv2.dnn.DetectionModel(str(Path(cfg).with_suffix(".weights")), cfg)
    model.setInputParams(scale=1 / 255, size=size[::-1])
    pixels = cv2.imread(image, cv2.IMREAD_COLOR_RGB)
    assert pixels is not None, f"{image} cannot be read"
    fitted = cv2.resize(pixels, size[::-1])

    def run() -> list[dict]:
        labels, scores, boxes = map(np.array, model.detect(fitted, threshold, 0.45))
        boxes[:, 2:] += boxes[:, :2]
        order = np.argsort(-scores)
        return [dict(boxes=boxes[order], scores=scores[order], labels=labels[order])]

    return run
