import contextlib
import json
import struct
import threading

import grain
import jax
import numpy as np
import pytest
from jax._src.array import ArrayImpl
from tensorboardX.proto.event_pb2 import Event

import jaxdet
from jaxdet import UserError, devices
from jaxdet.data.dataset import Dataset, Record
from jaxdet.evaluation import score
from jaxdet.inference import Model
from jaxdet.training import feeding, start
from jaxdet.training.monitoring import Monitor
from jaxdet.training.programs import Program
from jaxdet.training.workdir import Workdir
from tests.exports import Item, export, items
from tests.references import GOLDEN, real_data
from tests.samples import TINY_SSD, contents, flags, in_memory, run, tiny_ssd, write_voc

pytestmark = pytest.mark.unoptimised


def rows(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def tags(folder):
    found = set()
    for path in folder.glob("events*"):
        data = path.read_bytes()
        while data:
            [length] = struct.unpack("<Q", data[:8])
            found |= {value.tag for value in Event.FromString(data[12 : 12 + length]).summary.value}
            data = data[16 + length :]
    return found


def test_what_a_run_records(blocks, tmp_path):
    jaxdet.train(
        tiny_ssd(blocks, data__eval_splits="val,train", eval__protocols="coco,voc07"), tmp_path
    )
    stored = json.loads((tmp_path / "config.json").read_text())
    assert (stored["format_version"], stored["data"]["class_names"]) == (1, ["blue", "red"])
    first, last = rows(tmp_path)
    assert (first["step"], last["step"]) == (2, 4)
    assert last["train/loss"] == pytest.approx(last["train/loss/class"] + last["train/loss/box"])
    assert {"val/AP", "val/AP50", "val/AP/red", "val/voc07/AP", "val/loss", "train/AP"} <= set(last)
    assert {"loss", "loss/box", "learning_rate"} <= tags(tmp_path / "tensorboard/train")
    assert {"loss", "AP", "AP50", "detections/0"} <= tags(tmp_path / "tensorboard/val")


def test_recent_periodic_and_best_checkpoints_stay_across_a_resume(blocks, tmp_path, monkeypatch):
    evaluate = Model.evaluate

    def best_at_two(model, *arguments):
        return evaluate(model, *arguments)._replace(scores={"AP": 0.9 if model.step == 2 else 0.1})

    monkeypatch.setattr(Model, "evaluate", best_at_two)
    fields = dict(train__checkpoint_every=1, train__keep_every=5, eval__every=2)
    for steps in (4, 12):
        model = jaxdet.train(tiny_ssd(blocks, train__steps=steps, **fields), tmp_path)
    assert sorted(int(path.name) for path in (tmp_path / "checkpoints").iterdir()) == [
        2,
        5,
        10,
        11,
        12,
    ]
    assert [model.step, *(jaxdet.load(tmp_path, checkpoint=c).step for c in ("latest", 5))] == [
        2,
        12,
        5,
    ]
    assert [row["step"] for row in rows(tmp_path)] == list(range(1, 13))


def test_the_moving_average(blocks, tmp_path):
    jaxdet.train(tiny_ssd(blocks, train__ema=0.2, train__checkpoint_every=1), tmp_path)
    before, after = (jaxdet.load(tmp_path, checkpoint=step).variables for step in (3, 4))
    live = jaxdet.load(tmp_path, checkpoint=4, overrides={"train.ema": 0}).variables
    jax.tree.map(
        lambda a, b, c: np.testing.assert_allclose(a, 0.2 * b + 0.8 * c, atol=1e-6),
        after,
        before,
        live,
    )
    assert not np.allclose(
        after["params"]["head"]["box"]["bias"], live["params"]["head"]["box"]["bias"], atol=1e-6
    )


def test_a_diverged_state_is_never_saved(blocks, tmp_path):
    with pytest.raises(UserError, match="diverged at step"):
        jaxdet.train(
            tiny_ssd(blocks, optimizer__learning_rate=1e38, train__checkpoint_every=1), tmp_path
        )
    for step in (tmp_path / "checkpoints").iterdir():
        assert all(
            np.isfinite(x).all()
            for x in jax.tree.leaves(jaxdet.load(tmp_path, checkpoint=step.name).variables)
        )


def test_a_finished_or_different_run_is_left_as_it_is(blocks, tmp_path, tmp_path_factory, caplog):
    caplog.set_level("INFO", "jaxdet")
    jaxdet.train(tiny_ssd(blocks), tmp_path)
    before = contents(tmp_path)
    jaxdet.train(tiny_ssd(blocks), tmp_path)
    assert "has finished" in caplog.text
    with pytest.raises(UserError, match=r"(?s)seed was 0 and is now 1.*init\.checkpoint"):
        jaxdet.train(tiny_ssd(blocks, seed=1, train__steps=8), tmp_path)
    other = write_voc(tmp_path_factory.mktemp("other"), [("train", 5), ("val", 3)])
    with pytest.raises(UserError, match="are not the same"):
        jaxdet.train(tiny_ssd(other), tmp_path)
    with Workdir(tmp_path).claim(), pytest.raises(UserError, match="Another process"):
        jaxdet.train(tiny_ssd(blocks, train__steps=8), tmp_path)
    assert contents(tmp_path) == before


def test_init_checkpoint_starts_at_step_zero(blocks, tmp_path):
    first = jaxdet.train(tiny_ssd(blocks), tmp_path / "a")
    frozen = tiny_ssd(
        blocks,
        init__checkpoint=str(tmp_path / "a"),
        optimizer__learning_rate=0,
        seed=1,
        train__ema=0,
    )
    jax.tree.map(
        np.testing.assert_array_equal,
        jaxdet.train(frozen, tmp_path / "b").variables["params"],
        first.variables["params"],
    )
    assert rows(tmp_path / "b")[0]["step"] == 2


def test_each_image_counts_once_at_any_batch_size(blocks, tmp_path):
    jaxdet.train(tiny_ssd(blocks), tmp_path)
    dataset, results = jaxdet.open_dataset(blocks), []
    for size in (1, 3, 16):
        model = jaxdet.load(tmp_path, overrides={"eval.batch_size": size})
        results.append(model.evaluate(dataset))
        assert len(results[-1].detections) == 8
        assert results[-1].losses == pytest.approx(results[0].losses, rel=1e-5)
        assert results[-1].scores == pytest.approx(results[0].scores, abs=1e-6)
    alone = [model.predict([example.image])[0] for example in dataset]
    assert results[0].scores["AR100"] > 0
    assert score([example.truth for example in dataset], alone, model.class_names) == pytest.approx(
        results[0].scores, abs=1e-6
    )


@pytest.mark.parametrize(
    ("images", "size", "steps", "fitted"),
    [(200, (480, 640), 1500, (192, 256)), (118_000, (100, 90), 354_000, (96, 96))],
)
def test_the_schedule_and_the_size_follow_the_data(images, size, steps, fitted):
    dataset = Dataset.of([Record("a", None, "", size)] * images, [], ("a",))
    config = start.resolve(
        jaxdet.load_config(
            "ssd", {"data.max_side": 256, "train.min_steps": 1500, "train.epochs": 24}
        ),
        dataset,
        {"val": dataset},
    )
    assert (config.train.steps, config.data.size) == (steps, fitted)


def test_a_crowded_image_raises_the_detection_limit(tmp_path):
    grid = [("a", (x, y, x + 4, y + 4)) for x in range(0, 80, 5) for y in range(0, 60, 4)]
    export("coco", tmp_path / "data", items(7), val=[Item(objects=grid)])
    arguments = f"--workdir={tmp_path}/run", f"--config.data.path={tmp_path}/data"
    status, out, errors = run("--config=ssd", *arguments, *flags(TINY_SSD))
    assert status == 0, errors
    for text in "at most 300 detections per image and class", "NMS keeps at most 300", "AR300":
        assert text in out
    assert "Classes with no object to train on: 1 (a)" in errors

    model = jaxdet.load(
        tmp_path / "run",
        overrides={
            "data.max_objects": 0,
            "model.nms.score_threshold": 0,
            "model.nms.iou_threshold": 1,
        },
    )
    crowded = jaxdet.open_dataset(tmp_path / "data", "val")
    assert len(model.predict([crowded[0].image])[0].labels) == 100
    assert len(model.evaluate(crowded).detections[0].labels) == 64 * 3  # Every anchor and class.


def test_a_model_trained_on_tiles_predicts_and_scores_by_tiles(blocks):
    pieces = jaxdet.open_dataset(blocks)
    image, rows = np.full((240, 320, 3), 110, np.uint8), []
    for (x, y), (_, pixels, truth) in zip([(0, 0), (240, 180)], pieces, strict=False):
        image[y : y + 60, x : x + 80] = pixels
        rows += zip(truth.labels, truth.moved(x, y).boxes, strict=True)
    large = in_memory([image], [rows], pieces.class_names)
    tiled = {"data.augment": dict(name="random_tile", size=80)}
    whole, model = (jaxdet.load(GOLDEN / "workdirs/v1/run", overrides=o) for o in ({}, tiled))
    result = model.evaluate(large)
    assert result.scores["AP50"] > 0.9 > 0.3 > whole.evaluate(large).scores["AP50"]
    np.testing.assert_allclose(
        model.predict([image])[0].boxes[:4], result.detections[0].boxes[:4], atol=1e-3
    )


@pytest.mark.slow
@pytest.mark.unoptimised(False)
@pytest.mark.long
def test_the_default_config_learns_real_data(tmp_path):
    model = jaxdet.train(jaxdet.load_config("ssd", {"data.path": real_data("bccd")}), tmp_path)
    scores = model.evaluate(jaxdet.open_dataset(real_data("bccd"), "val")).scores
    assert scores["AP50"] > 0.87
    assert scores["AP"] > 0.55


@pytest.mark.parametrize("is_on", [False, True])
def test_the_deterministic_mode_reaches_training_and_inference(is_on, monkeypatch):
    jit, asked = jax.jit, []

    def noting(function, compiler_options, **rest):
        asked.append(compiler_options.get("xla_gpu_deterministic_ops", False))
        return jit(function, compiler_options=compiler_options, **rest)

    monkeypatch.setattr(jax, "jit", noting)
    Program.of(tiny_ssd(train__deterministic=is_on, data__class_names="a"))
    assert asked == [is_on, is_on]


def test_between_two_lines_a_gpu_gets_uint8_batches_and_sends_nothing_back(
    blocks, tmp_path, monkeypatch
):
    """The guard sees no read on a CPU, whose memory is the host's; so reads are counted too."""
    guard, reads, seen, sent = contextlib.ExitStack(), [], [], []
    before, read = Monitor.before, ArrayImpl._value.fget

    def watch(monitor, step, state, batch):
        if step == 2:  # The first compiles.
            guard.enter_context(jax.transfer_guard_host_to_device("disallow"))
            guard.enter_context(jax.transfer_guard_device_to_host("disallow_explicit"))
        if step == 8:
            guard.close()
        seen.append((isinstance(batch.images, jax.Array), str(batch.images.dtype), len(reads)))
        assert sum(sent) == step + 1  # The next batch is on its way.
        before(monitor, step, state, batch)

    def refuse_threads(*arguments, put=jax.device_put, **options):
        assert threading.current_thread() is threading.main_thread()
        sent.append(isinstance(arguments[0], jaxdet.Batch))
        return put(*arguments, **options)

    def converted(x, *arguments, convert=np.asarray, **options):
        reads.extend([1] * isinstance(x, ArrayImpl))
        return convert(x, *arguments, **options)

    monkeypatch.setattr(np, "asarray", converted)
    monkeypatch.setattr(Monitor, "before", watch)
    monkeypatch.setattr(jax, "device_put", refuse_threads)
    monkeypatch.setattr(ArrayImpl, "_value", property(lambda x: reads.append(1) or read(x)))
    monkeypatch.setattr(devices, "is_host", lambda: False)
    with guard:
        jaxdet.train(tiny_ssd(blocks, train__steps=10, train__log_every=8), tmp_path)
    assert len(set(seen[1:8])) == 1
    assert seen[1][:2] == (True, "uint8")
    assert seen[8][2] > seen[7][2]


def test_a_gpu_takes_every_batch_before_one_that_fails(monkeypatch):
    def batch(number):
        if number == 2:
            raise UserError("No image.")
        return np.full(jax.device_count(), number)

    monkeypatch.setattr(devices, "is_host", lambda: False)
    shares, data = grain.MapDataset.range(9).map(batch), jaxdet.load_config("ssd").data
    with feeding.fed(shares, data, lambda: None) as batches:
        assert [next(batches)[0] for _ in range(2)] == [0, 1]
        with pytest.raises(UserError, match="No image"):
            next(batches)
