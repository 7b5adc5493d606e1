"""OpenCV 4's Darknet reader as an oracle. `$JAXDET_OPENCV4` is a folder that it is installed in."""

import os
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

import jaxdet
from jaxdet import Instances, evaluation
from tests.references import lacking, real_data
from tests.samples import run, tiny_yolo, write

pytestmark = [pytest.mark.reference, pytest.mark.slow]


@pytest.fixture
def opencv(tmp_path):
    if not (folder := os.environ.get("JAXDET_OPENCV4")):
        lacking("set JAXDET_OPENCV4 to a folder with opencv-python-headless 4")

    def detect(cfg, weights, images, size):
        files = tmp_path / "images.npz", tmp_path / "results.npz"
        np.savez(files[0], *images)
        script = Path(__file__).with_name("opencv4.py")
        command = map(str, [sys.executable, script, cfg, weights, *files, *size[::-1]])
        subprocess.run([*command], env=os.environ | {"PYTHONPATH": folder}, check=True)
        results = np.load(files[1]).values()
        return [Instances.of(x[:, :4], x[:, 4], scores=np.float32(x[:, 5])) for x in results]

    return detect


@pytest.mark.parametrize(
    ("threshold", "rules", "tolerance"),
    [
        (0.2, {}, 0.02),  # Its reader's own least score. It resizes and suppresses unlike Darknet.
        (0.005, {"data.resample": "opencv", "model.distance_power": 0}, 0.002),
    ],
)
def test_yolo_fastest_scores_as_it_does_there(opencv, threshold, rules, tolerance, tmp_path):
    cfg = real_data("darknet/yolo-fastest/yolo-fastest-1.1.cfg")
    weights, least = cfg.with_suffix(".weights"), {"model.nms.score_threshold": threshold}
    model = jaxdet.load(cfg, weights=weights, overrides=least | rules)
    data = jaxdet.open_dataset(real_data("coco_sample"), "val").for_scoring(model.class_names)
    theirs = write(
        tmp_path / "a.cfg", cfg.read_text().replace("[yolo]", f"[yolo]\nthresh={threshold}")
    )
    found = opencv(theirs, weights, [example.image for example in data], (320, 320))
    expected = evaluation.score([x.truth for x in data], found, model.class_names)["AP50"]
    ours = model.evaluate(data).scores["AP50"]
    assert ours == pytest.approx(expected, abs=tolerance)
    assert ours > 0.2


@pytest.mark.parametrize("head", ["region", "yolo"])
def test_a_model_trained_here_detects_the_same_there(opencv, head, blocks, tmp_path):
    config = tiny_yolo(blocks, train__steps=200, data__multiscale__factors=())
    if head == "yolo":
        anchors = (16, 16), (24, 30), (48, 48)
        config.model.layers = (*config.model.layers[:-1], dict(name="yolo", anchors=anchors))
    model = jaxdet.train(config, tmp_path / "run")
    images = [cv2.resize(x.image, (64, 64)) for x in jaxdet.open_dataset(blocks, "val")]
    ours = model.predict(images, threshold=0.6)  # It takes a region's `thresh` as the least score.
    assert sum(len(found.labels) for found in ours) >= 4
    for flags in [], ["--fold_norm"]:
        status, out, _ = run(
            "export",
            f"--workdir={tmp_path}/run",
            "--format=darknet",
            f"--output={tmp_path}/out",
            *flags,
        )
        assert status == 0
        weights, cfg, _ = out.splitlines()
        for mine, theirs in zip(ours, opencv(cfg, weights, images, (64, 64)), strict=True):
            theirs = theirs.take(theirs.scores >= 0.6)
            np.testing.assert_array_equal(mine.labels, theirs.labels)
            np.testing.assert_allclose(mine.scores, theirs.scores, atol=1e-3)
            np.testing.assert_allclose(mine.boxes, theirs.boxes, atol=0.05)
