import json
import tracemalloc

import cv2
import jax
import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import jaxdet
from jaxdet import detectors
from jaxdet.data import loader
from jaxdet.nets.forms import skipping
from jaxdet.training import start
from jaxdet.training.step import make_gradients
from tests.samples import TINY_RCNN, flags, run

pytestmark = pytest.mark.xdist_group("masks")

TINY = TINY_RCNN | {"model.mask_head.channels": 8, "model.mask_head.depth": 1}


@pytest.fixture(scope="module")
def workdir(outlined, tmp_path_factory):
    overrides = TINY | {"data.path": outlined, "train.steps": 150, "train.log_every": 50}
    jaxdet.train(jaxdet.load_config("mask_rcnn", overrides), path := tmp_path_factory.mktemp("run"))
    return path


@pytest.mark.slow
@pytest.mark.tiny
def test_eval_gives_the_mask_ap_of_pycocotools(workdir, outlined, tmp_path):
    files = f"--json={tmp_path}/scores.json", f"--results={tmp_path}/results.json"
    status, out, _ = run("eval", f"--workdir={workdir}", *files)
    assert (status, "mask precision" in out) == (0, True)
    truth = COCO(outlined / "annotations/instances_val.json")
    oracle = COCOeval(truth, truth.loadRes(f"{tmp_path}/results.json"), "segm")
    for step in oracle.evaluate, oracle.accumulate, oracle.summarize:
        step()
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert [scores[f"mask/{key}"] for key in ("AP", "AP50", "AP75")] == pytest.approx(
        oracle.stats[:3]
    )
    assert scores["mask/AP50"] > 0.9


@pytest.mark.slow
@pytest.mark.tiny
def test_predict_writes_and_draws_masks(workdir, outlined, tmp_path):
    source = outlined / "val/val1.png"
    run("predict", f"--workdir={workdir}", f"--input={source}", f"--output={tmp_path}")
    rows = json.loads((tmp_path / "detections.json").read_text())
    model, image = jaxdet.load(workdir), cv2.imread(source)
    [found] = model.predict([image[..., ::-1]], 0.3)
    written = np.array([coco_mask.decode(row["mask"]) for row in rows], bool)
    np.testing.assert_array_equal(written, model.paste(found, image.shape))
    assert written.sum((1, 2)).min() > 300
    changed = (cv2.imread(tmp_path / source.name) != image).any(2)
    assert changed[written.any(0)].mean() > 0.9


@pytest.mark.slow
@pytest.mark.tiny
def test_evaluation_keeps_no_masks(workdir, outlined):
    model, dataset = jaxdet.load(workdir), jaxdet.open_dataset(outlined)
    model.evaluate(dataset)
    peaks = []
    for repeats in 10, 50:
        many = dataset.take(list(range(8)) * repeats)
        tracemalloc.start()
        detections = model.evaluate(many).detections
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    per_image = np.mean([len(found.labels) for found in detections])
    assert (peaks[1] - peaks[0]) / 320 < per_image * 28 * 28 * 4 / 2


@pytest.mark.slow
@pytest.mark.tiny
def test_data_without_masks_can_be_scored_but_not_trained_on(workdir, blocks, tmp_path):
    scores = jaxdet.load(workdir).evaluate(jaxdet.open_dataset(blocks)).scores
    assert ("AP" in scores, "mask/AP" in scores) == (True, False)
    overrides = flags(TINY | {"data.path": blocks})
    status, _, err = run("--config=mask_rcnn", f"--workdir={tmp_path}/run", *overrides)
    assert (status, "has no masks" in err, (tmp_path / "run").exists()) == (2, True, False)


def test_an_object_without_a_mask_is_not_scored(outlined):
    dataset = jaxdet.open_dataset(outlined).take([0])
    dataset.objects["mask"][1] = -1
    truth, masks = dataset.outlined_truth(0)
    assert truth.ignore.tolist() == [False, True]
    x, y, width, height = coco_mask.toBbox(masks[1])
    assert [x, y, x + width, y + height] == truth.boxes[1].tolist()


@pytest.mark.slow
@pytest.mark.unoptimised
def test_skipping_the_padding_changes_no_loss_or_gradient(outlined, monkeypatch):
    overrides = TINY | {"data.path": outlined}
    dataset = jaxdet.open_dataset(outlined)
    config = start.resolve(jaxdet.load_config("mask_rcnn", overrides), dataset, {})
    detector, batch = detectors.build(config, 2), loader.train_batches(dataset, config)[0]
    variables, results = start.initial_variables(config, detector), []
    for chunk in 2, 99:  # Of the 8 rows that may be positives.
        monkeypatch.setattr(skipping, "_CHUNK", chunk)
        results.append(jax.jit(make_gradients(config, detector))(variables, batch, 0, 0))
    assert abs(results[0][0]["mask"]["kernel"]).max() > 1e-3
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), *results)
