"""The peer's side of `darknet_speed.py`: OpenCV 4's DNN module, on a cfg and its weights.

Runs in the peer's environment.
"""

import functools
import sys

import cv2
import numpy as np
from answering import serve


def main(path: str, cfg: str, weights: str) -> None:
    case = dict(np.load(path))
    model = cv2.dnn.DetectionModel(weights, cfg)
    model.setInputParams(scale=1 / 255, size=case["fitted"].shape[1::-1])

    def detect(image: np.ndarray) -> list[float]:
        _, scores, _ = model.detect(image, float(case["threshold"]), 0.45)
        return sorted(map(float, scores), reverse=True)

    jobs = {name: functools.partial(detect, case[name]) for name in ("fitted", "photograph")}
    serve(f"OpenCV {cv2.__version__}", jobs)


if __name__ == "__main__":
    main(*sys.argv[1:])
