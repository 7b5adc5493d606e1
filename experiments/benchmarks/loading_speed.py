"""Times loading and augmenting 640x480 JPEGs on one core, beside torchvision's transforms.

    python -m experiments.benchmarks.loading_speed --peer_python=.venv-peer/bin/python

Both sides read, decode, augment, resize to 320x320 and batch the same files with their boxes, with
nothing cached. They take turns on the same core.
"""

import argparse
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

import jaxdet
from experiments.benchmarks.peer import started
from jaxdet.data import loader
from jaxdet.data.dataset import Dataset
from jaxdet.data.scenes import draw_scene
from jaxdet.runtime import tune_process

# `torchvision_loading.py` has the same ones.
RECIPES = {
    "ssd": ("color_jitter", "zoom_out", "ssd_crop", "flip"),
    "ssdlite": ("color_jitter", "ssd_crop", "flip"),
    "crop": ("ssd_crop", "flip"),
    "flip": ("flip",),
}
BATCH, BATCHES = 8, 16


def generate(root: Path) -> None:
    """Scenes with enough grain to make files of a photograph's size."""
    rng, rows = np.random.default_rng(0), ["filename,class,xmin,ymin,xmax,ymax"]
    for number in range(BATCH * BATCHES):
        image = cv2.resize(draw_scene(rng).image, (640, 480)) + rng.normal(0, 8, (480, 640, 1))
        quality = [cv2.IMWRITE_JPEG_QUALITY, 90]
        cv2.imwrite(str(root / f"{number}.jpg"), image.clip(0, 255).astype(np.uint8), quality)
        corners = rng.integers(0, 240, (7, 2))
        for box in np.hstack([corners, corners + rng.integers(20, 240, (7, 2))]):
            rows.append(f"{number}.jpg,thing,{','.join(map(str, box))}")
    (root / "train.csv").write_text("\n".join(rows))


def epochs(dataset: Dataset, recipe: str) -> Callable[[], tuple[int, ...]]:
    """Each call makes an epoch's batches, and gives their shape."""
    fields = {"data.augment": RECIPES[recipe], "data.size": 320, "data.cache_mb": 0}
    config = jaxdet.load_config("ssd", fields | {"train.batch_size": BATCH})
    batches, steps = loader.train_batches(dataset, config), itertools.count()
    return lambda: max(batches[step].images.shape for step in itertools.islice(steps, BATCHES))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--peer_python", default=sys.executable, help="a Python that has torchvision"
    )
    parser.add_argument("--data", help="a dataset of JPEG files, in place of the generated one")
    parser.add_argument("--rounds", type=int, default=9)
    flags = parser.parse_args()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # The peer inherits it.
    tune_process()
    with tempfile.TemporaryDirectory() as scratch:
        if not flags.data:
            generate(Path(scratch))
        dataset = jaxdet.open_dataset(flags.data or scratch).take(range(BATCH * BATCHES))
        files = [str(record.file) for record in dataset.records]
        case = [(file, dataset.truth(i).boxes.tolist()) for i, file in enumerate(files)]
        (path := Path(scratch, "case")).write_text(json.dumps(case))
        with started(flags.peer_python, "torchvision_loading.py", path, BATCH) as peer:
            kilobytes = np.mean([*map(os.path.getsize, files)]) / 1000
            print(f"Images a second, from files of {kilobytes:.0f} kB\n")
            print(f"| Augmentations | jaxdet | {peer.version} | Speed ratio (quartiles) |")
            print("| --- | --- | --- | --- |")
            for recipe, names in RECIPES.items():
                ours, check = epochs(dataset, recipe), np.testing.assert_array_equal
                mine, theirs, ratio = peer.compare(recipe, ours, check, flags.rounds)
                title = ", ".join(f"`{name}`" for name in names)
                rates = f"{len(files) / mine:.0f} | {len(files) / theirs:.0f}"
                print(f"| {title} | {rates} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
