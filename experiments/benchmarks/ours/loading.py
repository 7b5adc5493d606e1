"""jaxdet's side of loading: JPEGs are read, decoded, augmented, resized and batched on one core."""

import itertools
import os
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

import jaxdet
from jaxdet.data import loader
from jaxdet.data.scenes import draw_scene
from jaxdet.runtime import tune_process

VERSION = "jaxdet"
BATCH = 8


def photographs(folder: str, count: int, size: list[int]) -> Callable[[], int]:
    """Writes scenes with enough grain to make files of a photograph's size, and their boxes."""
    rng, rows = np.random.default_rng(0), ["filename,class,xmin,ymin,xmax,ymax"]
    Path(folder).mkdir()
    for number in range(count):
        image = cv2.resize(draw_scene(rng).image, size[::-1]) + rng.normal(0, 8, (*size, 1))
        quality = [cv2.IMWRITE_JPEG_QUALITY, 90]
        cv2.imwrite(f"{folder}/{number}.jpg", image.clip(0, 255).astype(np.uint8), quality)
        corners = rng.integers(0, size[0] // 2, (7, 2))
        for box in np.hstack([corners, corners + rng.integers(20, size[0] // 2, (7, 2))]):
            rows.append(f"{number}.jpg,thing,{','.join(map(str, box))}")
    return lambda: Path(folder, "train.csv").write_text("\n".join(rows))


def epoch(folder: str, augment: list[str]) -> Callable[[], list[tuple[int, ...]]]:
    """Gives the shape of each batch. Nothing is cached."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    tune_process()
    fields = {"data.augment": tuple(augment), "data.size": 320, "data.cache_mb": 0}
    config = jaxdet.load_config("ssd", fields | {"train.batch_size": BATCH})
    dataset = jaxdet.open_dataset(folder)
    batches, steps = loader.train_batches(dataset, config), itertools.count()
    return lambda: [batches[next(steps)].images.shape for _ in range(len(dataset) // BATCH)]
