"""Mask scores, against pycocotools."""

import json

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from jaxdet import Instances
from jaxdet.evaluation import score
from jaxdet.evaluation.coco import figures
from jaxdet.evaluation.masks import MaskScores
from tests.references import real_data

pytestmark = pytest.mark.reference


def rows(annotations, labels, **fields):
    columns = {name: np.array([row[key] for row in annotations]) for name, key in fields.items()}
    if "ignore" in columns:
        columns["ignore"] = columns["ignore"].astype(bool)
    boxes = np.array([row["bbox"] for row in annotations]).reshape(-1, 4)
    boxes = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
    return Instances.of(boxes, [labels[row["category_id"]] for row in annotations], **columns)


def oracle(truth, found, kind, **params):
    evaluation = COCOeval(truth, found, kind)
    vars(evaluation.params).update(params)
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation


def compare(truth, results):
    found, labels = truth.loadRes(results), {id: i for i, id in enumerate(sorted(truth.cats))}
    scores = MaskScores([f"c{id}" for id in labels])
    for image in np.random.default_rng(0).permutation(sorted(truth.imgs)).tolist():
        true, guessed = truth.imgToAnns[image], found.imgToAnns[image]
        scores.add(
            image,
            rows(true, labels, ignore="iscrowd", areas="area"),
            [truth.annToRLE(row) for row in true],
            rows(guessed, labels, scores="score"),
            [row["segmentation"] for row in guessed],
        )
    expected = oracle(truth, found, "segm")
    expected.summarize()
    wanted = dict(zip(np.ravel(figures()), expected.stats, strict=True))
    for id, label in labels.items():
        wanted[f"AP/c{id}"] = expected.eval["precision"][:, :, label, 0, -1].mean()
    wanted = {f"mask/{key}": value for key, value in wanted.items() if value > -1}
    ours = {key: value for key, value in scores.scores().items() if "AP50/" not in key}
    assert ours == pytest.approx(wanted, abs=1e-6)
    return ours


def test_coco_results():
    folder = real_data("coco_sample/metric_check")
    truth = COCO(folder / "instances_val2014_100.json")
    results = json.loads((folder / "instances_val2014_fakesegm100_results.json").read_text())
    assert compare(truth, results)["mask/AP"] > 0.3


def scenes(seed):
    """Overlapping rectangles of all sizes, with crowds, repeated detections and tied scores."""
    rng, truth, results = np.random.default_rng(seed), COCO(), []

    def row(image, label, box):
        bitmap = np.zeros((200, 200), np.uint8, order="F")
        bitmap[box[1] : box[1] + box[3], box[0] : box[0] + box[2]] = 1
        return dict(image_id=image, category_id=label, segmentation=coco_mask.encode(bitmap))

    objects = []
    for image in range(1, 7):
        for _ in range(rng.integers(12)):
            box = np.array([*rng.integers(10, 40, 2), *rng.integers(10, rng.choice([40, 150]), 2)])
            own = row(image, label := int(rng.integers(1, 3)), box)
            own |= dict(id=1 + len(objects), iscrowd=int(rng.random() < 0.2), bbox=box.tolist())
            objects.append(own | dict(area=box[2:].prod()))
            for _ in range(rng.choice([0, 1, 2, 60])):
                guess = row(image, label, box + rng.integers(-4, 5, 4))
                results.append(guess | dict(score=rng.integers(1, 9) / 8))
    images = [dict(id=id, height=200, width=200) for id in range(1, 8)]
    categories = [dict(id=id) for id in (1, 2, 3)]
    truth.dataset = dict(info={}, images=images, annotations=objects, categories=categories)
    truth.createIndex()
    return truth, results


@pytest.mark.parametrize("seed", range(5))
def test_random_scenes(seed):
    compare(*scenes(seed))


def test_proposal_recall_ignores_classes():
    truth, results = scenes(0)
    results = [r | dict(score=i / len(results), category_id=3) for i, r in enumerate(results)]
    found, labels = truth.loadRes(results), {1: 0, 2: 1, 3: 2}
    truths = [rows(truth.imgToAnns[i], labels, ignore="iscrowd") for i in truth.imgs]
    detections = [rows(found.imgToAnns[i], labels, scores="score") for i in truth.imgs]
    ours = score(truths, detections, "abc", ["proposals"])
    recall = oracle(truth, found, "bbox", useCats=0, maxDets=[10, 100, 300, 1000]).eval["recall"]
    for i, count in enumerate((10, 100, 300, 1000)):
        assert ours[f"proposals/AR{count}"] == pytest.approx(recall[:, 0, 0, i].mean())
        assert ours[f"proposals/R50@{count}"] == pytest.approx(recall[0, 0, 0, i])
    assert 0 < ours["proposals/AR10"] < ours["proposals/AR1000"]
