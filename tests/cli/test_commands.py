import json
import shutil

import cv2
import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import jaxdet
from tests.references import GOLDEN
from tests.samples import TINY_SSD, contents, flags, plain_iou, run, write, write_voc

pytestmark = pytest.mark.unoptimised

TRAINED = GOLDEN / "workdirs/v1/run"
WORKDIR = f"--workdir={TRAINED}"


def test_eval_prints_the_protocol_and_writes_flat_json(blocks, tmp_path):
    arguments = (
        f"--config.data.path={blocks}",
        "--config.eval.protocols",
        "coco,voc07",
        f"--json={tmp_path}/new/a.json",
    )
    status, out, _ = run("eval", WORKDIR, "--split=val", *arguments)
    scores = json.loads((tmp_path / "new/a.json").read_text())
    assert status == 0
    assert {"AP", "AP50", "AP75", "AP/red", "AP/blue", "voc07/AP"} <= set(scores)
    assert all(0 <= value <= 1 for value in scores.values())
    for text in "3 images", "IoU 0.50 to 0.95", "11 recall points", f"{scores['AP/red']:.3f}":
        assert text in out


def test_results_come_back_in_the_files_own_ids(blocks, tmp_path):
    run("convert", f"--input={blocks}", "--format=coco", f"--output={tmp_path}/data")
    fields = json.loads((file := tmp_path / "data/annotations/instances_val.json").read_text())
    for kind, key, ids in (
        ("categories", "category_id", {1: 90, 2: 0}),
        ("images", "image_id", {1: 7, 2: 5, 3: 2**40}),
    ):
        for row, field in [(r, "id") for r in fields[kind]] + [
            (r, key) for r in fields["annotations"]
        ]:
            row[field] = ids[row[field]]
    write(file, json.dumps(fields))
    arguments = "eval", WORKDIR, f"--config.data.path={file}", f"--json={tmp_path}/scores.json"
    assert "holds a dataset's annotations" in run(*arguments, f"--results={file}")[2]
    assert "on 'val', 3 images" in run(*arguments, f"--results={tmp_path}/found.json")[1]
    oracle = COCOeval(COCO(file), COCO(file).loadRes(f"{tmp_path}/found.json"), "bbox")
    oracle.evaluate(), oracle.accumulate(), oracle.summarize()
    assert (
        0.3
        < oracle.stats[0]
        == pytest.approx(json.loads((tmp_path / "scores.json").read_text())["AP"])
    )


def test_eval_takes_another_datasets_only_split(tmp_path):
    write_voc(tmp_path / "other", [("test", 2)])
    assert "on 'test', 2 images" in run("eval", WORKDIR, f"--config.data.path={tmp_path}/other")[1]


def test_class_names_stay_text(blocks, tmp_path):
    workdir, data = (
        shutil.copytree(TRAINED, tmp_path / "run"),
        shutil.copytree(blocks, tmp_path / "data"),
    )
    for path in (workdir / "config.json", *data.glob("Annotations/*")):
        path.write_text(
            path.read_text().replace('"red"', '"[/b] :dog:"').replace(">red<", ">[/b] :dog:<")
        )
    assert "[/b] :dog:" in run("eval", f"--workdir={workdir}", f"--config.data.path={data}")[1]


def test_predict_gives_boxes_in_each_images_own_pixels(blocks, tmp_path):
    _, image, truth = jaxdet.open_dataset(blocks)[0]
    write(tmp_path / "in/a.png", image)
    write(tmp_path / "in/deep/a.png", image.repeat(5, 0).repeat(3, 1))
    write(tmp_path / "in/broken.jpg", b"junk")
    output = tmp_path / "in/out"
    for _ in range(2):  # The second run must not take the first one's pictures as input.
        status, out, errors = run(
            "predict", WORKDIR, f"--input={tmp_path}/in", f"--output={output}"
        )
        assert (status, "broken.jpg" in errors, "2 image(s)" in out) == (0, True, True)
    rows = json.loads((output / "detections.json").read_text())
    assert set(rows[0]) == {"file", "class", "score", "box"}
    for file, scale in ("a.png", 1), ("deep/a.png", np.array([3, 5, 3, 5])):
        boxes = [
            next(r["box"] for r in rows if (r["file"], r["class"]) == (file, name))
            for name in ("red", "blue")
        ]
        assert plain_iou(np.array(boxes), truth.boxes * scale).diagonal().min() > 0.6
        drawn, original = (cv2.imread(str(root / file)) for root in (output, tmp_path / "in"))
        assert drawn.shape == original.shape
        assert (drawn != original).any()


@pytest.mark.parametrize("output", ["in", "photos"])
def test_predict_replaces_no_picture_but_its_own(output, tmp_path):
    for folder in ("in", "photos"):
        write(tmp_path / folder / "a.png", np.zeros((9, 9, 3), np.uint8))
    before = contents(tmp_path)
    status, _, errors = run(
        "predict", WORKDIR, f"--input={tmp_path}/in/a.png", f"--output={tmp_path / output}"
    )
    assert (status, "would replace" in errors, contents(tmp_path)) == (2, True, before)


def test_an_earlier_prediction_does_not_unlock_the_other_files_of_a_folder(tmp_path):
    for path in ("one.png", "two.png", "photos/two.png"):
        write(tmp_path / path, np.zeros((9, 9, 3), np.uint8))
    statuses = [
        run("predict", WORKDIR, f"--input={tmp_path / name}", f"--output={tmp_path}/photos")[0]
        for name in ("one.png", "one.png", "two.png")
    ]
    assert statuses == [0, 0, 2]


def test_only_the_runs_own_holdout_is_scored(blocks, tmp_path):
    data = write_voc(tmp_path / "data", [("train", 8)])
    workdir = f"--workdir={tmp_path}/run"
    assert run("--config=ssd", workdir, f"--config.data.path={data}", *flags(TINY_SSD))[0] == 0
    assert "'holdout', 1 images" in run("eval", workdir)[1]
    other = write_voc(tmp_path / "other", [("train", 9)])
    assert "held out no such" in run("eval", workdir, f"--config.data.path={other}")[2]
    _, _, errors = run("eval", workdir, f"--config.data.path={other}", "--split=train")
    assert "Images in both 'train' and 'train': 7" in errors
    assert (
        "held out no such"
        in run("eval", WORKDIR, f"--config.data.path={blocks}", "--split=holdout")[2]
    )


def test_predict_refuses_arrays_that_are_not_images():
    model = jaxdet.load(TRAINED)
    assert model.predict([]) == []
    for wrong in np.zeros((9, 9, 3), np.uint8), [np.zeros((9, 9, 3))]:
        with pytest.raises(jaxdet.UserError, match="list of uint8 RGB"):
            model.predict(wrong)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--config=nowhere.py", "no file nowhere.py"),
        ("--config=ssd:mobilenet", "Did you mean 'mobilenet_v2'"),
        ("--config.data.path=nowhere", "does not exist"),
        ("--config.data.train_split=trian", "no split 'trian'"),
        ("--config.data.eval_splits=test", "no split 'test'"),
        ("--config.train.stepz=3", "Did you mean 'steps'"),
        ("--config.train.steps=many", "integer"),
        ("--config.train.steps", "needs a number"),
        ("--config.data.class_names=red", "filled in from the data"),
        ("--config.model.head.kernel_size=2", "1, 3, 5 or 7"),
        ("--config.model.features=c4,c3", "finest first"),
        ("--config.model.features=c9", "no feature map 'c9'"),
        ("--config.init.backbone=no.safetensors", "no weights at"),
        ("--config.init.checkpoint=nowhere", "init.checkpoint"),
    ],
)
def test_a_mistake_is_a_short_error_and_writes_nothing(argument, message, blocks, tmp_path):
    arguments = (
        "--config=ssd",
        f"--workdir={tmp_path}/run",
        f"--config.data.path={blocks}",
        *flags(TINY_SSD),
    )
    status, out, errors = run(*arguments, argument)
    assert (status, out, list(tmp_path.iterdir())) == (2, "", [])
    assert message in errors
    assert len(errors.splitlines()) <= 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["evl"], "Did you mean 'eval'"),
        (["eval", "--workdir=nowhere"], "is not a folder"),
        (["eval", WORKDIR, f"--json={TRAINED}/config.json"], "run's own files"),
        (["eval", WORKDIR], "blocks does not exist"),
        (["eval", WORKDIR, "--checkpoint=7"], "Choose from: best, latest, 200"),
        (["predict", WORKDIR, "--input=nowhere", "--output=out"], "does not exist"),
        (["predict", WORKDIR, "--input=.", "--output=out"], "no image"),
        (["predict", WORKDIR, "--input=.", "--output=out", "--threshold=30"], "from 0 to 1"),
    ],
)
def test_other_commands_explain_mistakes(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, _, errors = run(*arguments)
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert message in errors


@pytest.mark.parametrize("theirs", ["config.json", "checkpoints/1/weights", "metrics.jsonl"])
def test_a_folder_that_is_not_a_run_is_not_written_to(theirs, tmp_path):
    write(tmp_path / theirs, "{}")
    before = contents(tmp_path)
    status, _, errors = run("--config=ssd", f"--workdir={tmp_path}")
    assert (status, "Choose another folder" in errors, contents(tmp_path)) == (2, True, before)
