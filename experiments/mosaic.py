"""Tiled prediction on a mosaic of the generated set, beside the score of its pieces.

    python -m experiments.mosaic --workdir=runs/ssd

The pieces are the validation images, row after row, with nothing between them. Their sizes vary, so
no tile lines up with one. The memory is that of the whole `predict` command, drawing included.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import jaxdet
from jaxdet import Instances, evaluation
from jaxdet.data.dataset import Dataset
from jaxdet.data.geometry import FILL
from jaxdet.viz.drawing import encode

# The command, then Linux's account of it. `ru_maxrss` would count the memory of its parent.
_MEASURED = """
from jaxdet.cli.main import main
status = main()
print(open("/proc/self/status").read())
raise SystemExit(status)
"""


def mosaic(dataset: Dataset, side: int) -> tuple[np.ndarray, Instances, list[int]]:
    """The image, its objects, and the index of each piece."""
    image, parts, used = np.full((side, side, 3), FILL, np.uint8), [], []
    examples = [dataset.example(index, masks=False) for index in range(len(dataset))]
    x = y = bottom = 0
    for index, (_, pixels, truth) in itertools.cycle(enumerate(examples)):
        height, width, _ = pixels.shape
        x, y = (0, bottom) if x + width > side else (x, y)
        if y + height > side:
            break
        image[y : y + height, x : x + width] = pixels
        parts.append(truth.moved(x, y))
        used.append(index)
        x, bottom = x + width, max(bottom, y + height)
    return image, Instances.joined(parts), used


def measure(workdir: str | Path, side: int, *flags: str) -> dict[str, float]:
    model, dataset = jaxdet.load(workdir), jaxdet.open_dataset(split="val")
    image, truth, used = mosaic(dataset, side)
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "mosaic.png")).write_bytes(encode(image, ".png"))
        command = [sys.executable, "-c", _MEASURED, "predict", "--threshold=0", "--tile", *flags]
        command += [
            f"--workdir={Path(workdir).absolute()}",
            f"--input={path}",
            f"--output={scratch}/found",
        ]
        began = time.monotonic()
        status = subprocess.check_output(command, cwd=Path(__file__).parent.parent, text=True)
        seconds = time.monotonic() - began
        rows = json.loads(Path(scratch, "found/detections.json").read_bytes())
    labels = [model.class_names.index(row["class"]) for row in rows]
    scores = np.array([row["score"] for row in rows], np.float32)
    found = Instances.of([row["box"] for row in rows], labels, scores=scores)
    return {
        "pieces": len(used),
        "AP50 of the pieces": model.evaluate(dataset.take(used)).scores["AP50"],
        "AP50 by tiles": evaluation.score([truth], [found], model.class_names)["AP50"],
        "peak GiB": int(status.partition("VmHWM:")[2].split()[0]) / 2**20,
        "seconds": seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--workdir", required=True, help="a run on the generated set")
    parser.add_argument("--side", type=int, default=6000)
    flags, others = parser.parse_known_args()
    for name, value in measure(flags.workdir, flags.side, *others).items():
        print(f"{name}: {value:.4g}")


if __name__ == "__main__":
    main()
