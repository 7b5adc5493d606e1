import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from jaxdet import Instances
from jaxdet.evaluation import score
from jaxdet.evaluation.coco import figures
from tests.references import real_data, recorded, xyxy
from tests.samples import random_boxes

EXPECTED = json.loads(recorded("tfod/metrics/expected.json").read_text())
FIGURES = [key for keys in figures() for key in keys]
TFOD_COCO = (
    *(
        f"Precision/mAP{tail}"
        for tail in ("", "@.50IOU", "@.75IOU", " (small)", " (medium)", " (large)")
    ),
    *(
        f"Recall/AR@{tail}"
        for tail in ("1", "10", "100", "100 (small)", "100 (medium)", "100 (large)")
    ),
)


@pytest.mark.reference
@pytest.mark.parametrize("name", EXPECTED["results"])
def test_scores_agree_with_tfod(name):
    run, a = EXPECTED["results"][name], dict(np.load(recorded("tfod/metrics/detections.npz")))
    ignore = a[f"gt_{run['flags_supplied'][0]}"] if run["flags_supplied"] else None
    truth = Instances.of(xyxy(a["gt_boxes"]), a["gt_classes"] - 1, ignore=ignore)
    found = Instances.of(xyxy(a["det_boxes"]), a["det_classes"] - 1, scores=a["det_scores"])
    images, names = range(EXPECTED["num_images"]), [c["name"] for c in EXPECTED["categories"]]
    inputs = (
        [truth.take(a["gt_image"] == i) for i in images],
        [found.take(a["det_image"] == i) for i in images],
        names,
    )
    if run["evaluator"].startswith("Coco"):
        scores, keys = (
            score(*inputs),
            {f"DetectionBoxes_{k}": f for k, f in zip(TFOD_COCO, FIGURES, strict=True)},
        )
    else:
        protocol = "voc_weighted" if run["evaluator"].startswith("Weighted") else "voc"
        threshold = float(next(iter(run["metrics"])).split("@")[1].split("IOU")[0])
        scores = score(*inputs, [protocol], threshold)
        keys = {key: f"{protocol}/AP{key.split('IOU')[1]}" for key in run["metrics"]}
    for key, value in run["metrics"].items():
        assert scores.get(keys[key]) == (
            None if value is None else pytest.approx(value, abs=1e-6)
        ), key


def compare_with_pycocotools(truth, results):
    ids = [category["id"] for category in sorted(truth["categories"], key=lambda c: c["id"])]

    def rows(annotations, image, **fields):
        mine = [a for a in annotations if a["image_id"] == image]
        boxes = [[x, y, x + w, y + h] for x, y, w, h in (a["bbox"] for a in mine)]
        extra = {
            ours: np.array([a[theirs] for a in mine], kind)
            for ours, (theirs, kind) in fields.items()
        }
        return Instances.of(boxes, [ids.index(a["category_id"]) for a in mine], **extra)

    images = sorted(image["id"] for image in truth["images"])
    truths = [
        rows(truth["annotations"], i, ignore=("iscrowd", bool), areas=("area", float))
        for i in images
    ]
    scores = score(
        truths,
        [rows(results, i, scores=("score", np.float32)) for i in images],
        [str(i) for i in ids],
    )

    oracle = COCO()
    oracle.dataset = {"info": {}} | truth
    oracle.createIndex()
    run = COCOeval(oracle, oracle.loadRes(results), "bbox")
    run.evaluate(), run.accumulate(), run.summarize()
    np.testing.assert_allclose(
        [scores.get(figure, -1) for figure in FIGURES], run.stats, atol=1e-6, rtol=0
    )
    per_class = run.eval["precision"][..., 0, -1]
    np.testing.assert_allclose(
        [scores.get(f"AP/{i}", -1) for i in ids], per_class.mean((0, 1)), atol=1e-6, rtol=0
    )
    np.testing.assert_allclose(
        [scores.get(f"AP50/{i}", -1) for i in ids], per_class[0].mean(0), atol=1e-6, rtol=0
    )
    return scores


@pytest.mark.reference
def test_coco_agrees_with_pycocotools_on_real_annotations():
    folder = real_data("coco_sample/metric_check")
    files = "instances_val2014_100.json", "instances_val2014_fakebbox100_results.json"
    scores = compare_with_pycocotools(*(json.loads((folder / name).read_text()) for name in files))
    assert (round(scores["AP"], 3), round(scores["AP50"], 3)) == (0.505, 0.697)  # As published.


@given(st.integers(0, 9999))
def test_coco_agrees_with_pycocotools_on_random_boxes(seed):
    rng, annotations, results = np.random.default_rng(seed), [], []
    for n, (x1, y1, x2, y2) in enumerate(random_boxes(rng, 30, largest=150).tolist(), 1):
        row = dict(
            image_id=int(rng.integers(1, 5)),
            category_id=int(rng.integers(1, 4)),
            bbox=[x1, y1, x2 - x1, y2 - y1],
        )
        annotations.append(
            row | dict(id=n, iscrowd=int(rng.random() < 0.15), area=(x2 - x1) * (y2 - y1))
        )
        for _ in range(rng.integers(3) + (n == 1)):
            moved = (row["bbox"] + rng.integers(0, 9, 4)).tolist()
            results.append(row | dict(bbox=moved, score=rng.integers(1, 32) / 32))
    numbered = [{"id": i} for i in range(1, 6)]
    compare_with_pycocotools(
        dict(images=numbered, categories=numbered, annotations=annotations), results
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_raised_limit_agrees_with_pycocotools(seed):
    rng = np.random.default_rng(seed)
    boxes = random_boxes(rng, 500, extent=400, largest=60)
    truth = Instances.of(boxes, rng.random(500) < 0.1, ignore=rng.random(500) < 0.02)
    picks = rng.integers(0, 500, 700)
    moved = boxes[picks] + np.tile(rng.integers(0, 4, (700, 2)), 2)
    found = Instances.of(moved, truth.labels[picks], scores=rng.random(700))
    scores = score([truth], [found], "ab")

    def rows(instances, **columns):
        sizes = instances.boxes[:, 2:] - instances.boxes[:, :2]
        columns |= dict(bbox=np.hstack([instances.boxes[:, :2], sizes]), area=sizes.prod(1))
        return [
            dict(id=1 + i, image_id=1, category_id=int(label))
            | {k: v[i].tolist() for k, v in columns.items()}
            for i, label in enumerate(instances.labels)
        ]

    oracle, numbered = COCO(), [{"id": 0}, {"id": 1}]
    oracle.dataset = dict(
        info={}, images=numbered, categories=numbered, annotations=rows(truth, iscrowd=truth.ignore)
    )
    oracle.createIndex()
    run = COCOeval(oracle, oracle.loadRes(rows(found, score=found.scores)), "bbox")
    run.params.maxDets = [1, 10, 100, 500]
    run.evaluate(), run.accumulate()
    precision, recall = run.eval["precision"], run.eval["recall"]
    expected = [*precision[..., :3, -1].mean((0, 1, 2)), *recall[..., 0, :].mean((0, 1))]
    keys = "AP", "APs", "APm", "AR1", "AR10", "AR100", "AR500"
    np.testing.assert_allclose([scores[key] for key in keys], expected, atol=1e-6, rtol=0)


def test_perfect_detections_of_ten_thousand_boxes():
    corners = 10 * np.mgrid[:100, :100].reshape(2, -1).T
    truth = Instances.of(np.hstack([corners, corners + 12]), [0] * 10_000)
    found = truth.replace(scores=np.ones(10_000))
    scores = score([truth], [found], ["a"], ["coco", "voc"])
    assert [scores[key] for key in ("AP", "AR10000", "voc/AP", "AR100")] == pytest.approx(
        [1, 1, 1, 0.01]
    )
    assert score([truth], [found], ["a"], limit=100)["AP"] < 0.02
    assert "AR200" not in score([truth.take(slice(100))], [found], ["a"])


@pytest.mark.parametrize(("protocol", "key"), [("coco", "AP"), ("voc", "voc/AP")])
def test_a_region_ignored_for_any_class(protocol, key):
    objects, region = [[0, 0, 9, 9], [20, 0, 29, 9]], [50, 50, 70, 70]
    found = Instances.of(
        [region, region, *objects], [0, 1, 0, 1], scores=np.array([9, 8, 7, 6]) / 9
    )
    figures = [
        score(
            [Instances.of([*objects, region], [0, 1, label], ignore=np.arange(3) == 2)],
            [found],
            "ab",
            [protocol],
        )[key]
        for label in (-1, 0)
    ]
    assert figures == pytest.approx([1, 0.75])


def test_voc_by_hand():
    """Best first: true, false, on a difficult object, true, a duplicate. Ten objects count."""
    boxes = [[10 * i, 0, 10 * i + 9, 9] for i in range(11)]
    truth = Instances.of(boxes, [0] * 11, ignore=np.arange(11) == 10)
    picks = [boxes[0], [0, 50, 9, 59], boxes[10], boxes[1], boxes[1], boxes[2]]
    found = Instances.of(picks, [0] * 6, scores=np.linspace(0.9, 0.4, 6))
    scores = score([truth], [found], ["a"], ["voc", "voc07"])
    assert scores["voc/AP"] == pytest.approx((1 + 2 / 3 + 3 / 5) / 10)
    assert scores["voc07/AP"] == pytest.approx((1 + 1 + 2 / 3 + 3 / 5) / 11)


@pytest.mark.parametrize(
    ("protocol", "key"),
    [("coco", "AP"), ("voc", "voc/AP"), ("voc07", "voc07/AP"), ("voc_weighted", "voc_weighted/AP")],
)
def test_perfect_none_and_padded(protocol, key):
    truth = Instances.of([[0, 0, 9, 9], [20, 20, 50, 70]], [0, 1])
    perfect, names = truth.replace(scores=np.array([0.9, 0.8])), ["a", "b", "never seen"]
    scores = score([truth.pad(5)], [perfect.pad(7)], names, [protocol])
    assert scores[key] == pytest.approx(1)
    assert f"{key}/never seen" not in scores
    assert score([truth], [perfect.take(slice(0))], names, [protocol])[key] == 0
