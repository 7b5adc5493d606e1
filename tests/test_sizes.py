"""The largest inputs that must hold, each in a process of its own so that its memory is known."""

import json
import subprocess
import sys

import cv2
import numpy as np
import pytest

from tests.exports import Item, encoded, export, items
from tests.references import ROOT
from tests.samples import TINY_SSD, flags

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

MEASURED = """
import re, sys
from jaxdet.cli.main import main
status = main()
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
sys.exit(status)
"""


def train(tmp_path, *arguments):
    """The command's output, and its peak memory in GiB."""
    places = f"--workdir={tmp_path}/run", f"--config.data.path={tmp_path}/data"
    command = [sys.executable, "-c", MEASURED, "--config=ssd", *places, *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout, int(result.stdout.split()[-1]) / 2**20


def test_ten_thousand_boxes(tmp_path):
    grid = [("a", (x, y, x + 8, y + 8)) for x in range(0, 1000, 10) for y in range(0, 1000, 10)]
    crowded = Item("many.png", grid, encoded(np.zeros((1000, 1000, 3), np.uint8)), (1000, 1000))
    export("coco", tmp_path / "data", [crowded, *items(15)], val=[crowded, *items(3, "v")])
    out, peak = train(tmp_path, "--config.train.steps=6", "--config.data.size=384")
    assert "at most 10000 detections per image and class" in out
    assert peak < 4


def test_an_image_of_twenty_thousand_pixels_a_side(tmp_path):
    image, boxes = np.zeros((20_000, 20_000), np.uint8), []
    for x, y in np.random.default_rng(0).integers(0, 19_900, (300, 2)).tolist():
        image[y : y + 90, x : x + 90] = 255
        boxes.append(("a", (x, y, x + 90, y + 90)))
    vast = Item("vast.jpg", boxes, cv2.imencode(".jpg", image)[1].tobytes(), image.shape)
    export("csv", tmp_path / "data", [vast])
    tiled = {"data.augment": "random_tile", "data.augment.0.size": 512, "train.steps": 300}
    _, peak = train(tmp_path, *flags(TINY_SSD | tiled), "--config.data.eval_splits=train")
    last = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert last["train/AP50"] > 0.8
    assert peak < 5


def test_thirteen_thousand_classes(tmp_path):
    rows = [(f"c{i}", (i % 50, i % 30, i % 50 + 30, i % 30 + 30)) for i in range(13_204)]
    split = [item._replace(objects=rows[i::140]) for i, item in enumerate(items(140))]
    export("coco", tmp_path / "data", split, val=split[:20])
    out, peak = train(tmp_path, *flags(TINY_SSD))
    assert "c13203" in out
    assert peak < 4
