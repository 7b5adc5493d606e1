import json
import os
import signal

import cv2
import numpy as np
import pytest

import jaxdet
from experiments import mosaic
from jaxdet import Instances, fusion
from jaxdet.data import tiles
from jaxdet.data.dataset import Example
from jaxdet.data.geometry import crop
from jaxdet.progress import Progress
from jaxdet.stitching import stitch
from tests.references import GOLDEN
from tests.samples import contents, plain_iou, run, write

pytestmark = pytest.mark.xdist_group("prediction")

TRAINED = GOLDEN / "workdirs/v1/run"


def predict(source, output, *more):
    return run("predict", f"--workdir={TRAINED}", f"--input={source}", f"--output={output}", *more)


def write_video(path, frames, codec="MJPG"):
    path.parent.mkdir(parents=True, exist_ok=True)
    code, size = cv2.VideoWriter.fourcc(*codec), frames[0].shape[1::-1]
    writer = cv2.VideoWriter(os.fsencode(path), cv2.CAP_FFMPEG, code, 25, size)
    for frame in frames:
        writer.write(frame[..., ::-1].copy())
    writer.release()


def test_videos_among_images_and_unreadable_files(blocks, tmp_path):
    data, source, output = jaxdet.open_dataset(blocks), tmp_path / "in", tmp_path / "out"
    frames = [example.image.repeat(2, 0).repeat(2, 1) for example in data]
    write_video(source / "a.avi", frames)
    write_video(source / "b\udcff %d.mpg", frames[:3], "PIM1")
    write_video(source / "b\udcff %d.mpg.mp4", frames[:2], "mp4v")  # The name that b's copy wants.
    write(source / "a.png", frames[0])
    write(source / "broken.mp4", b"junk")
    before = contents(source)
    status, out, said = predict(source, output, "--format=yolo")
    assert (status, "1 image(s) and 13 frame(s)" in out, "broken.mp4" in said) == (0, True, True)
    rows = [r for r in json.loads((output / "detections.json").read_text()) if r["file"] == "a.avi"]
    for frame, example in enumerate(data):
        boxes = np.array([row["box"] for row in rows if row["frame"] == frame])
        assert plain_iou(2 * example.truth.boxes, boxes).max(1).min() > 0.6
    for name, count in ("a.avi", 8), ("b\udcff %d.mpg.mp4", 2), ("b\udcff %d.mpg_2.mp4", 3):
        copy = cv2.VideoCapture(os.fsencode(output / name))
        assert (copy.get(cv2.CAP_PROP_FRAME_COUNT), copy.get(cv2.CAP_PROP_FPS)) == (count, 25)
    assert len([*output.glob("labels/a/*.txt"), *output.glob("labels/a.txt")]) == 9
    assert "would replace" in predict(source, source)[2]
    assert contents(source) == before


def test_a_damaged_frame_is_passed_over_and_sigterm_keeps_the_results(
    blocks, tmp_path, monkeypatch
):
    write_video(path := tmp_path / "a.avi", [jaxdet.open_dataset(blocks)[0].image] * 20)
    frames = path.read_bytes().split(b"\xff\xd8")
    frames[4] = bytes(400) + frames[4][400:]
    path.write_bytes(b"\xff\xd8".join(frames))
    status, out, said = predict(path, tmp_path / "whole")
    assert (status, "19 frame(s)" in out, "left out: 1" in said) == (0, True, True)
    monkeypatch.setattr(Progress, "update", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    assert predict(path, tmp_path / "cut")[0] == 130
    rows = json.loads((tmp_path / "cut/detections.json").read_text())
    assert {row["frame"] for row in rows} == set(range(9)) - {3}
    assert cv2.VideoCapture(str(tmp_path / "cut/a.avi")).get(cv2.CAP_PROP_FRAME_COUNT) == 8


def test_results_are_never_taken_for_those_of_other_images_or_classes(blocks, tmp_path):
    data, found = f"--config.data.path={blocks}", tmp_path / "found.json"
    assert run("eval", f"--workdir={TRAINED}", data, "--split=val", f"--results={found}")[0] == 0
    scoring = "eval", f"--detections={found}", data, f"--json={tmp_path}/a.json"
    assert "has no image" in run(*scoring, "--split=train")[2]
    assert run(*scoring, "--config.data.classes=red")[0] == 0
    assert json.loads((tmp_path / "a.json").read_text())["AP50"] > 0.9
    found.write_text(found.read_text().replace("category_name", "note"))
    assert "category_name" in run(*scoring, "--config.data.classes=red")[2]
    for theirs in '{"format_version": 1}', "red\nblue\n":
        write(tmp_path / "a.json", theirs)
        assert "not what eval writes" in run(*scoring)[2]


@pytest.mark.parametrize(
    ("stems", "is_clear"),
    [(range(1, 13), False), (range(1, 9), True), (("000100", "000007"), True)],
)
def test_numbered_files_are_not_confused_with_their_places(stems, is_clear, tmp_path):
    for stem in stems:
        write(tmp_path / f"val/{stem}.png", np.full((20, 200, 3), int(stem), np.uint8))
        write(tmp_path / f"val/{stem}.txt", f"0 {(int(stem) + 2) / 200} 0.5 0.02 1\n")
    rows = [dict(image_id=int(s), category_id=1, bbox=[int(s), 0, 4, 20], score=1) for s in stems]
    found = write(tmp_path / "found.json", json.dumps(rows))
    _, out, said = run("eval", f"--detections={found}", f"--config.data.path={tmp_path}/val")
    assert ("precision   1.000" in out, "`file_name`" in said) == (is_clear, not is_clear)


def test_coco_and_yolo_results_are_read_back(blocks, tmp_path):
    formats = "--format=coco", "--format=yolo,json", "--no_draw"
    for name in (blocks / "ImageSets/Main/val.txt").read_text().split():
        write(tmp_path / f"set/images/{name}.png", (blocks / f"JPEGImages/{name}.png").read_bytes())
    assert predict(tmp_path / "set/images", tmp_path / "set", *formats)[0] == 0
    assert not any(tmp_path.glob("set/*.png"))
    rows = json.loads((tmp_path / "set/detections.json").read_text())
    labelled = jaxdet.open_dataset(tmp_path / "set", format="yolo")
    np.testing.assert_allclose(labelled.objects["box"], [row["box"] for row in rows], atol=0.01)
    assert [labelled.class_names[k] for k in labelled.objects["label"]] == [
        r["class"] for r in rows
    ]
    scored = f"--detections={tmp_path}/set/coco.json", f"--config.data.path={blocks}"
    assert run("eval", *scored, f"--json={tmp_path}/a.json")[0] == 0
    assert json.loads((tmp_path / "a.json").read_text())["AP50"] > 0.9


def test_no_label_file_replaces_another(tmp_path):
    for name in "7.jpg", "7.png", "classes.png":
        write(tmp_path / "in" / name, np.zeros((9, 9, 3), np.uint8))
    assert predict(tmp_path / "in", tmp_path / "out", "--format=yolo")[0] == 0
    names = {path.name for path in tmp_path.glob("out/labels/*")}
    assert names == {"7.txt", "7.png.txt", "classes.txt", "classes.png.txt"}
    assert predict(tmp_path / "in", tmp_path / "out", "--format=yolo", "--threshold=0")[0] == 0
    write(tmp_path / "out/labels/7.txt", "0 0.5 0.5 0.2 0.2\n")
    assert "has been edited" in predict(tmp_path / "in", tmp_path / "out", "--format=yolo")[2]
    assert "no 'voc'" in predict(tmp_path / "in", tmp_path / "out", "--format=voc")[2]


def test_views_are_averaged_by_score():
    box, far = np.array([10, 10, 50, 50]), [100, 10, 140, 50]
    one = Instances.of([box, box + 1, far], [0, 0, 0], scores=np.float32([0.9, 0.2, 0.5]))
    other = Instances.of([box - 4, far], [0, 1], scores=np.float32([0.3, 0.1]))
    fused = fusion.fuse([one, other])
    np.testing.assert_allclose(fused.scores, [0.6, 0.25, 0.1, 0.05], atol=1e-6)
    np.testing.assert_allclose(fused.boxes, [box - 1, far, box + 1, far], atol=1e-4)
    assert len(fusion.fuse([one.take(slice(0))] * 2).boxes) == 0


def test_a_mirror_swaps_sides_and_masks():
    config = jaxdet.load_config("ssd", {"data.class_names": ("left_hand", "cat", "right_hand")})
    masks = np.float32([[[255, 0]] * 2] * 2)
    found = fusion.unmirrored(Instances.of([[1, 2, 4, 8]] * 2, [0, 1], masks=masks), 10, config)
    assert (found.labels.tolist(), found.boxes[0].tolist()) == ([2, 1], [6, 2, 9, 8])
    assert found.masks[0, 0].tolist() == [0, 255]


def test_averaging_and_tiles_give_the_same_in_eval_and_predict(blocks):
    data, kept = jaxdet.open_dataset(blocks, "val"), {}
    model = jaxdet.load(
        TRAINED, overrides={"eval.flip": True, "eval.scales": (1, 1.5), "eval.tile": 70}
    )
    model.evaluate(data, kept.__setitem__)
    [found], [plain] = (m.predict([data[0].image]) for m in (model, jaxdet.load(TRAINED)))
    np.testing.assert_allclose(found.scores[:5], kept[0].scores[:5], atol=1e-5)
    assert plain_iou(data[0].truth.boxes, found.boxes[:4]).max(1).min() > 0.5
    assert abs(found.scores[0] - plain.scores[0]) > 1e-3


@pytest.mark.parametrize("seed", range(5))
def test_objects_larger_than_a_tile_come_back_whole(seed):
    rng = np.random.default_rng(seed)
    corners = 200 * np.mgrid[:3, :2].reshape(2, -1).T + rng.uniform(5, 30, (6, 2))
    boxes = np.hstack([corners, corners + rng.uniform(40, 160, (6, 2))])
    masks = np.full((6, 28, 28), 255, np.float32)
    example = Example(
        "", np.zeros((400, 600, 3), np.uint8), Instances.of(boxes, [0] * 6, masks=masks)
    )
    cover = tiles.cover((400, 600), (96, 128))
    seen = (crop(example, *tile.window).truth for tile in cover)
    found = stitch(cover, [x.replace(scores=rng.uniform(0.5, 1, len(x.labels))) for x in seen])
    assert len(found.boxes) == 6
    assert plain_iou(boxes, found.boxes).max(1).min() > 0.95
    assert (found.masks[:, 2:-2, 2:-2] > 127).mean() > 0.98


@pytest.mark.slow
def test_tiles_of_a_large_mosaic_score_as_its_pieces(default_run):
    figures = mosaic.measure(default_run, 6000)
    assert figures["AP50 by tiles"] > figures["AP50 of the pieces"] - 0.03 > 0.9
    assert figures["peak GiB"] < 2
