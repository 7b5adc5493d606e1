"""A whole project through the commands: a config, records, a label map and a checkpoint."""

import json
import shutil

import cv2
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from tensorboardX.proto.event_pb2 import Event

import jaxdet
from jaxdet.data.formats.record_files import Spool, TFRecordFile
from jaxdet.training import checkpoints, scoring
from jaxdet.training.workdir import Workdir
from tests.references import GOLDEN, real_data
from tests.samples import PIPELINE, run, write

pytestmark = [pytest.mark.xdist_group("tfod_project"), pytest.mark.unoptimised]
SAVED = GOLDEN / "tfod/seeded/tf1_saved/model.ckpt-7"
MORE = f"""
train_config {{
  fine_tune_checkpoint: "{SAVED}" fine_tune_checkpoint_type: "detection"
  freeze_variables: "Conv2d_[0-9]+(_depthwise|_pointwise)?/"
}}
eval_config {{ num_examples: 2 num_visualizations: 1 metrics_set: "pascal_voc_detection_metrics" }}
eval_input_reader {{ name: "again" tf_record_input_reader {{ input_path: "data/val.record" }} }}
"""
FLAGS = "--config.eval.train_sample=3", "--config.train.keep_every=2"


@pytest.fixture(scope="module")
def home(blocks, tmp_path_factory):
    """Trained for four steps, in `run`."""
    home = tmp_path_factory.mktemp("project")
    assert (
        run("convert", f"--input={blocks}", "--format=tfrecord", f"--output={home / 'data'}")[0]
        == 0
    )
    next((home / "data").glob("*.pbtxt")).rename(home / "data/map.pbtxt")
    text = (PIPELINE + MORE).replace("use_dropout: false", "use_dropout: true")
    config = write(home / "pipeline.config", text.replace("num_classes: 3", "num_classes: 2"))
    status, _, err = run(f"--config={config}", f"--workdir={home / 'run'}", *FLAGS)
    assert status == 0, err
    return home


def rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_every_reader_and_a_sample_of_the_training_set_are_scored(home):
    last = rows(home / "run")[-1]
    assert last["step"] == 4
    assert {"val/AP", "again/voc/AP", "train_sample/AP50", "train/loss/regularization"} <= set(last)
    status, out, err = run("eval", f"--workdir={home / 'run'}", "--split=again")
    assert (status, "on 'again', 2 images" in out, "2 of the 3 images" in err) == (0, True, True)


def test_the_frozen_backbone_is_the_checkpoints_and_the_rest_has_learnt(home, tmp_path):
    stored = jaxdet.load(write(tmp_path / "a.config", PIPELINE), weights=SAVED).variables["params"]
    ours = jaxdet.load(home / "run").variables["params"]
    for path, x in flatten_dict(ours["backbone"]).items():
        np.testing.assert_array_equal(x, flatten_dict(stored["backbone"])[path])
    moved, box = (ours[p][n] for p, n in (("neck", "extra0"), ("head", "box0")))
    assert 0 < abs(moved["conv"]["kernel"] - stored["neck"]["extra0"]["conv"]["kernel"]).max() < 0.1
    assert abs(box["kernel"]).max() < 0.1 < abs(stored["head"]["box0"]["kernel"]).max()


def test_the_average_is_kept_and_used_only_when_asked_for(home):
    raw, averaged = (
        jaxdet.load(home / "run", overrides={"eval.averaged": flag}).variables["params"]["head"]
        for flag in (False, True)
    )
    _, stored = checkpoints.read_variables(Workdir(home / "run"), "best", averaged=False)
    np.testing.assert_array_equal(raw["box1"]["bias"], stored["params"]["head"]["box1"]["bias"])
    assert (raw["box1"]["bias"] != averaged["box1"]["bias"]).any()


def test_tensorboard_shows_detections_beside_the_truth(home):
    [file] = (home / "run/tensorboard/val").iterdir()
    events = [Event.FromString(data) for _, data in TFRecordFile(file, Spool()).scan()]
    [picture] = [x.image for event in events for x in event.summary.value if x.HasField("image")]
    pixels = cv2.imdecode(np.frombuffer(picture.encoded_image_string, np.uint8), cv2.IMREAD_COLOR)
    left, right = np.hsplit(pixels, 2)
    assert 0 < (left != right).any(2).mean() < 0.5


def test_it_resumes_without_its_checkpoint(home, tmp_path):
    shutil.copytree(home, tmp_path / "moved")
    config = tmp_path / "moved/pipeline.config"
    write(
        config,
        config.read_text().replace(str(SAVED), "gone").replace("num_steps: 4", "num_steps: 5"),
    )
    status, _, err = run(f"--config={config}", f"--workdir={tmp_path / 'moved/run'}", *FLAGS)
    assert (status, "Resuming at step 4" in err) == (0, True), err
    status, _, err = run(f"--config={config}", f"--workdir={tmp_path / 'new'}")
    assert (status, "fine_tune_checkpoint is 'gone'" in err) == (2, True)


def test_following_scores_each_checkpoint_once_as_it_appears(home, tmp_path, monkeypatch):
    workdir = shutil.copytree(home / "run", tmp_path / "run")
    held = (workdir / "checkpoints/4").rename(tmp_path / "held")
    command = "eval", f"--workdir={workdir}", "--follow", f"--json={tmp_path / 'a.json'}"
    status, out, err = run(*command, "--timeout=0")
    assert (status, out.startswith("step 2 "), "No new checkpoint" in err) == (0, True, True)
    monkeypatch.setattr(
        scoring.time, "sleep", lambda s: s == 2 and held.rename(workdir / "checkpoints/4")
    )
    status, out, _ = run(*command)
    assert (status, len(out.splitlines())) == (0, 1)
    followed = rows(workdir / "followed/val")
    assert [row["step"] for row in followed] == [2, 4]
    assert followed[1]["val/loss"] == pytest.approx(rows(workdir)[-1]["val/loss"])
    assert json.loads((tmp_path / "a.json").read_text())["AP"] == followed[1]["val/AP"]
    assert rows(workdir) == rows(home / "run")


def test_a_checkpoint_is_scored_without_the_training_records(home, tmp_path):
    shutil.copytree(home / "data", tmp_path / "data")
    (tmp_path / "data/train.record").unlink()
    model = f"--config={write(tmp_path / 'a.config', PIPELINE)}", f"--weights={SAVED}"
    status, out, err = run("eval", *model)
    assert (status, "model.ckpt-7 on 'val', 3 images" in out) == (0, True), err
    (tmp_path / "data/val.record").unlink()
    status, _, err = run("eval", *model)
    assert (status, ", line " in err, "'data/val.record'" in err) == (2, True, True)


@pytest.mark.slow
@pytest.mark.unoptimised(False)
@pytest.mark.long
def test_the_raccoon_project_learns(tmp_path):
    home, records = real_data("raccoon"), tmp_path / "records"
    labels = f"--input={home / 'data/train_labels.csv'}", "--config.data.skip_missing"
    assert (
        run("convert", *labels, "--split=train", "--format=tfrecord", f"--output={records}")[0] == 0
    )
    overrides = {
        "data.files": f"train={records / 'train.record'},val={home / 'data/test.record'}",
        "data.label_map": str(home / "training/object-detection.pbtxt"),
        "init.checkpoint": "",
        "train.batch_size": 4,
        "train.steps": 60,
        "train.log_every": 20,
    }
    jaxdet.train(
        home / "training/ssd_mobilenet_v1_pets.config", tmp_path / "run", overrides=overrides
    )
    first, _, last = (row["train/loss"] for row in rows(tmp_path / "run"))
    assert last < 0.85 * first
