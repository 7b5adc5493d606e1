"""Times loading and augmenting 640x480 JPEGs on one core, beside torchvision's transforms.

    python -m experiments.benchmarks.loading_speed --peer_python=.venv-peer/bin/python

Both sides read, decode, augment, resize to 320x320 and batch the same files with their boxes, with
nothing cached. They take turns on the same core.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

import jaxdet
from experiments.benchmarks.ssd_speed import PEER_MALLOC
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


def compare(recipe: str, dataset: Dataset, peer: subprocess.Popen, rounds: int) -> str:
    """A row of the table."""
    assert peer.stdin
    assert peer.stdout
    fields = {"data.augment": RECIPES[recipe], "data.size": 320, "data.cache_mb": 0}
    config = jaxdet.load_config("ssd", fields | {"train.batch_size": BATCH})
    batches, seconds = loader.train_batches(dataset, config), []
    for turn in range(1 + rounds):  # The first warms up.
        start = time.perf_counter()
        shapes = {batches[turn * BATCHES + step].images.shape for step in range(BATCHES)}
        elapsed = time.perf_counter() - start
        print(recipe, file=peer.stdin, flush=True)
        their_time, their_shape = json.loads(peer.stdout.readline())
        assert shapes == {tuple(their_shape)} == {(BATCH, 320, 320, 3)}
        seconds.append((elapsed, their_time))
    timed = np.array(seconds[1:])
    low, ratio, high = np.percentile(timed[:, 1] / timed[:, 0], [25, 50, 75])
    mine, theirs = BATCH * BATCHES / np.median(timed, 0)
    return f"{mine:.0f} | {theirs:.0f} | {ratio:.2f} ({low:.2f} to {high:.2f})"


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
        script = Path(__file__).with_name("torchvision_loading.py")
        with subprocess.Popen(
            [flags.peer_python, script, path, str(BATCH)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | PEER_MALLOC,
        ) as peer:
            assert peer.stdout
            version = json.loads(peer.stdout.readline())
            kilobytes = np.mean([*map(os.path.getsize, files)]) / 1000
            print(f"Images a second, from files of {kilobytes:.0f} kB\n")
            print(f"| Augmentations | jaxdet | {version} | Speed ratio (quartiles) |")
            print("| --- | --- | --- | --- |")
            for recipe, names in RECIPES.items():
                row = compare(recipe, dataset, peer, flags.rounds)
                print(f"| {', '.join(f'`{name}`' for name in names)} | {row} |", flush=True)


if __name__ == "__main__":
    main()
