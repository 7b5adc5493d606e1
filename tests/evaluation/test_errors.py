import json

import numpy as np
import pytest

import jaxdet
from jaxdet import Instances, evaluation
from jaxdet.analysis import Analysis
from jaxdet.evaluation import bootstrap, errors, thresholds
from jaxdet.evaluation.verdicts import Kind, judge
from tests.references import GOLDEN, real_data
from tests.samples import flawed_scenes, in_memory, run, write

TIDE = json.loads((GOLDEN / "tide/costs.json").read_text())


@pytest.mark.reference
@pytest.mark.parametrize("seed", range(8))
def test_errors_cost_what_tidecv_says(seed):
    costs = errors.costs(judge(*flawed_scenes(seed), classes=4))
    assert min(TIDE["generated"][seed]) >= 0 < sum(TIDE["generated"][seed])
    assert [*costs.values()] == pytest.approx(TIDE["generated"][seed], abs=1e-6)


@pytest.mark.reference
@pytest.mark.parametrize("kind", ["bbox", "segm"])
def test_a_results_file_is_scored_with_no_model_and_no_images(kind, tmp_path):
    folder = real_data("coco_sample/metric_check")
    results = f"--detections={folder}/instances_val2014_fake{kind}100_results.json"
    status, out, _ = run(
        "eval", results, f"--config.data.path={folder}", "--errors", f"--json={tmp_path}/a.json"
    )
    scores = json.loads((tmp_path / "a.json").read_text())
    assert (status, out.count("at threshold 0.3")) == (0, 5)
    if kind == "segm":
        assert (scores["mask/AP"], scores["mask/AP50"]) == pytest.approx((0.3195, 0.5623), abs=1e-4)
        return
    assert (scores["AP"], scores["AP50"]) == pytest.approx((0.5046, 0.6970), abs=1e-4)
    ours = [scores[f"errors/{kind.name.lower()}"] for kind in errors.ERRORS]
    assert ours == pytest.approx(TIDE["metric_check"], abs=1e-4)  # Its scores tie.
    assert scores["interval/AP/low"] < scores["AP"] < scores["interval/AP/high"]


@pytest.mark.parametrize("seed", range(4))
def test_a_draw_scores_as_its_images_repeated(seed):
    (truths, found), rng = flawed_scenes(seed, images=12), np.random.default_rng(seed)
    draws = [np.arange(12), rng.integers(12, size=12), rng.integers(12, size=3)]
    weights = np.array([np.bincount(draw, minlength=12) for draw in draws])
    ours = bootstrap.weighted_scores(judge(truths, found, 4), weights)
    for row, draw in enumerate(draws):
        plain = evaluation.score([truths[i] for i in draw], [found[i] for i in draw], "abcd")
        assert (ours["AP"][row], ours["AP50"][row]) == pytest.approx((plain["AP"], plain["AP50"]))


def test_the_interval_is_as_wide_as_ap_varies_between_splits():
    splits = [judge(*flawed_scenes(seed, images=60), 4) for seed in range(40)]
    scores = [bootstrap.weighted_scores(v, np.ones((1, 60), int))["AP50"][0] for v in splits]
    intervals = [bootstrap.interval(bootstrap.resampled(v)["AP50"]) for v in splits[:6]]
    width = np.mean([high - low for _, low, high in intervals])
    assert width == pytest.approx(2 * 1.96 * np.std(scores, ddof=1), rel=0.25)


@pytest.mark.parametrize("seed", range(4))
def test_thresholds_agree_with_filtering_first(seed):
    truths, found = flawed_scenes(seed)
    found = [rows.replace(scores=rows.scores.round(1)) for rows in found]  # With ties.
    whole = judge(truths, found, 4)

    def f1(threshold, label):
        kept = judge(truths, [rows.take(rows.scores >= threshold) for rows in found], 4).detections
        kept = kept[(kept["label"] == label) & kept["counts"][:, 0]]
        return 2 * kept["hits"][:, 0].sum() / (len(kept) + whole.object_counts()[label])

    curve = thresholds.curves(whole)[1]
    assert curve.best().f1 == pytest.approx(max(f1(x / 10, 1) for x in range(11)))
    assert curve.best().f1 == pytest.approx(f1(curve.best().threshold, 1))
    counts = thresholds.confusion(whole, 0.5)
    down, across = (sum(n for pair, n in counts.items() if pair[axis] == 1) for axis in (0, 1))
    assert down == whole.object_counts()[1]
    assert (counts[1, 1] / across, counts[1, 1] / down) == pytest.approx(curve.at(0.5)[1:3])


@pytest.fixture(scope="module")
def scene():
    """Five objects in a row, and a clean image."""
    boxes = [(x, 0, x + 20, 20) for x in range(0, 150, 30)]
    truths = [[(0, box) for box in boxes], [(1, boxes[0])]]
    dataset = in_memory([np.zeros((60, 150, 3), np.uint8)] * 2, truths, ("a", "b"))
    rows = [
        (boxes[0], 0, 0.6),
        (boxes[0], 0, 0.5),  # A duplicate.
        (boxes[1], 1, 0.9),  # Of another class.
        ((70, 0, 90, 20), 0, 0.8),  # Loose.
        ((100, 0, 120, 20), 1, 0.4),  # Both.
        ((0, 30, 20, 50), 0, 0.7),  # On nothing.
        ((50, 30, 70, 50), 0, 0.1),  # Under the threshold.
    ]
    boxes_, labels, scores = zip(*rows, strict=True)
    found = [Instances.of(boxes_, labels, scores=np.float32(scores))]
    return dataset, [*found, Instances.of([boxes[0]], [1], scores=np.float32([0.6]))]


def test_each_kind_of_error_in_one_scene(scene):
    analysis = Analysis(*scene, threshold=0.3)
    kinds = judge([scene[0].truth(0)], scene[1][:1], 2).detections["kind"]
    assert [Kind(k).name[:3] for k in kinds] == ["CLA", "LOC", "BAC", "TRU", "DUP", "BOT", "BAC"]
    assert analysis.errors["count"].tolist() == [1, 1, 1, 1, 1, 2]
    assert analysis.confusion().to_numpy().tolist() == [[1, 1, 3], [0, 1, 0], [3, 1, 0]]
    assert analysis.images[["wrong", "unfound"]].to_numpy().tolist() == [[5, 4], [0, 0]]
    assert analysis.suspects["doubt"].tolist() == ["another class", "another box", "no label"]
    assert analysis.classes.loc["a", ["precision", "recall", "best threshold"]].tolist() == [
        0.25,
        0.2,
        0.6,
    ]
    assert analysis.show_worst().startswith(b"\x89PNG")
    assert analysis.show_suspects().startswith(b"\x89PNG")


def test_a_paired_interval_is_tighter_than_either_ones_own():
    truths, found = flawed_scenes(0, images=60)
    objects = [[*zip(t.labels, t.boxes, strict=True)] for t in truths]
    dataset = in_memory([np.zeros((8, 8, 3), np.uint8)] * 60, objects, "abcd")
    one, other = (Analysis(dataset, [x.take(x.scores > s) for x in found], 0.3) for s in (0, 0.1))
    value, low, high = one.against(other).loc["AP50"]
    _, own_low, own_high = one.intervals.loc["AP50"]
    assert 0 < low < value < high < low + (own_high - own_low) / 2
    assert (one.against(one).to_numpy() == 0).all()
    with pytest.raises(jaxdet.UserError, match="same images"):
        one.against(Analysis(dataset.take(range(50)), found[:50], 0.3))


ROW = dict(image_id=1, category_id=1, bbox=[1, 2, 3, 4], score=0.5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([ROW | dict(image_id=77)], "no image_id 77"),
        ([ROW | dict(category_id=0)], "no category_id 0"),
        ([ROW | dict(file_name="nowhere.png")], "no image nowhere.png"),
        ([ROW | dict(bbox=[5, 5, -1, 3])], "row 0: its `bbox`"),
        ([ROW | dict(bbox=None)], "neither"),
        ([ROW | dict(score="high")], "[0].score"),
        ([ROW | dict(segmentation=dict(size=[9, 9], counts="0"))], "not of its image's size"),
        (dict(annotations=[ROW]), "not a results file"),
        ('[{"image_id": 1', "not sound JSON"),
    ],
)
def test_a_wrong_results_file_is_explained(content, message, outlined, tmp_path):
    path = write(tmp_path / "a.json", content if isinstance(content, str) else json.dumps(content))
    status, _, said = run("eval", f"--detections={path}", f"--config.data.path={outlined}")
    assert (status, message in said) == (2, True), said


@pytest.mark.parametrize("form", ["ids", "text", "stems", "files", "utf-16", "empty"])
def test_results_as_tools_write_them(form, outlined, tmp_path):
    rows = json.loads((outlined / "annotations/instances_val.json").read_text())["annotations"]
    for row in rows:
        id = row["image_id"]
        row |= dict(score=0.9) | {
            "text": dict(image_id=str(id), category_id=float(row["category_id"]), score="0.9"),
            "stems": dict(image_id=f"val{id}"),
            "files": dict(image_id=9 - id, file_name=f"C:\\photos\\val{id}.png"),
        }.get(form, {})
    text = json.dumps([] if form == "empty" else rows).encode(
        "utf-16" if form == "utf-16" else "utf-8"
    )
    arguments = f"--config.data.path={outlined}", f"--json={tmp_path}/scores.json", "--errors"
    assert run("eval", f"--detections={write(tmp_path / 'a.json', text)}", *arguments)[0] == 0
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["AP"] == scores.get("mask/AP", 0) == (form != "empty")
