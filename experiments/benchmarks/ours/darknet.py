"""jaxdet's side of the races on Darknet's files: from an RGB image in memory to detections."""

from collections.abc import Callable
from pathlib import Path

import cv2
import jax
import numpy as np

import jaxdet
from jaxdet import detectors
from jaxdet.interop.darknet.export import darknet_files
from jaxdet.runtime import tune_process
from jaxdet.training import start

VERSION = "jaxdet"


def random_v2_tiny(folder: str, image: str) -> Callable[[], list[int]]:
    """Writes one with the image's own statistics, and a last layer that is sure of a few boxes."""
    fields = {
        "model.fork": "alexeyab",
        "data.resize": "stretch",
        "model.style": {"norm_momentum": 0},
    }
    config = jaxdet.load_config("yolo:v2_tiny", fields)
    config.data.class_names = tuple(map(str, range(80)))
    detector = detectors.build(config, 80)
    variables, pixels = start.initial_variables(config, detector), _read(image, [416, 416])[None]
    variables |= jax.jit(lambda v: detector.apply(v, pixels, None, train=True)[1])(variables)
    last = variables["params"]["layers"]["014"]
    last["kernel"] *= np.tile([0.5] * 4 + [2] + [8] * 80, 5)
    last["bias"] -= np.tile([0] * 4 + [3] + [0] * 80, 5)
    files = darknet_files(jaxdet.Model(config, variables), "tiny")
    return lambda: [Path(folder, f"tiny{suffix}").write_bytes(x) for suffix, x in files.items()]


def _read(image: str, size: list[int]) -> np.ndarray:
    pixels = cv2.imread(image, cv2.IMREAD_COLOR_RGB)
    assert pixels is not None, f"{image} cannot be read"
    return cv2.resize(pixels, size[::-1])


def detect(cfg: str, image: str, size: list[int], threshold: float) -> Callable[[], list]:
    tune_process()
    weights, least = Path(cfg).with_suffix(".weights"), {"model.nms.score_threshold": threshold}
    model, pixels = jaxdet.load(cfg, weights=weights, overrides=least), _read(image, size)

    def run() -> list[dict]:
        [found] = model.predict([pixels])
        return [dict(boxes=found.boxes, scores=found.scores, labels=found.labels)]

    return run
