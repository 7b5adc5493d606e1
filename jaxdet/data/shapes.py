"""The built-in generated set: a TFDS dataset, prepared once into the cache."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import filelock
import numpy as np

from jaxdet.data.masks import as_png
from jaxdet.data.scenes import CLASS_NAMES, draw_scene
from jaxdet.runtime import cache_dir

log = logging.getLogger(__name__)

_NAME, _VERSION = "jaxdet_shapes", "2.0.0"  # Raise it with any change to the scenes or features.
_SPLITS = {"train": 480, "val": 100, "test": 100}


def prepared() -> Path:
    """Its folder."""
    data_dir = cache_dir() / "datasets"
    data_dir.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(data_dir / "shapes.lock"):
        if not (data_dir / _NAME / _VERSION).exists():
            from jaxdet.data.writers import tfds  # TFDS takes a second to import.

            log.info("Generating the built-in dataset, once, into %s", data_dir)
            splits = {split: _rows(split) for split in _SPLITS}
            tfds.prepare(data_dir, _NAME, _VERSION, CLASS_NAMES, splits, masks=True)
    return data_dir / _NAME / _VERSION


def _rows(split: str) -> Iterator[dict[str, Any]]:
    from jaxdet.data.writers import tfds

    for index in range(_SPLITS[split]):
        scene = draw_scene(np.random.default_rng([list(_SPLITS).index(split), index]))
        (height, width, _), objects = scene.image.shape, []
        for label, mask in zip(scene.labels, scene.masks, strict=True):
            x, y, w, h = cv2.boundingRect(mask.view(np.uint8))
            box = x / width, y / height, (x + w) / width, (y + h) / height
            png = as_png(mask.view(np.uint8), (height, width))
            objects.append(tfds.object_row(box, label, w * h, png))
        image = cv2.imencode(".png", scene.image[..., ::-1])[1].tobytes()
        yield tfds.row(f"{split}_{index:04}.png", index, image, objects)
