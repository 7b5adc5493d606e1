"""The reader, on files that TensorFlow 1.15 and 2.15 wrote."""

import contextlib
import json
import shutil

import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdet
from jaxdet.data.formats.record_files import checksum
from jaxdet.errors import UserError
from jaxdet.interop import foreign
from jaxdet.interop.tfod import leveldb
from jaxdet.interop.tfod.checkpoint import AVERAGE, Checkpoint, locate
from tests.golden.tfod.seeded import inputs
from tests.references import GOLDEN, xyxy
from tests.samples import run, write

SEEDED = GOLDEN / "tfod/seeded"
WHOLE = {"tf1_saved": "tf1_saved/model.ckpt-7", "tf2_saved": "tf2_saved/ckpt-7"}
BACKBONES = {"tf1_saved": "tf1_saved/classification.ckpt", "tf2_saved": "tf2_saved/classification"}
FILES = [locate(SEEDED / name) for name in (*WHOLE.values(), BACKBONES["tf1_saved"])]
AVERAGES = """eval_config { use_moving_averages: true }
train_config { optimizer { adam_optimizer { learning_rate { constant_learning_rate {} } } } }"""


def config_file(name, folder, more="", *change):
    text = inputs.SAVED[name].replace(*change) if change else inputs.SAVED[name]
    return write(folder / "pipeline.config", text + more)


@pytest.mark.reference
@pytest.mark.parametrize("name", WHOLE)
def test_a_training_checkpoint_gives_the_recorded_detections(name, tmp_path):
    arrays, stored = np.load(SEEDED / f"{name}.npz"), Checkpoint(locate(SEEDED / WHOLE[name]))
    for variable, shape in json.loads(arrays["variables"].tobytes()).items():
        np.testing.assert_array_equal(stored[variable], inputs.weights(variable, shape))
    model = jaxdet.load(config_file(name, tmp_path), weights=SEEDED / WHOLE[name])
    [found] = model.predict([inputs.image()])
    np.testing.assert_allclose(found.scores, arrays["detection_scores"], atol=1e-5)
    first = xyxy(found.boxes[:2]) / ([120, 150] * 2)  # So thin a network ties on the others.
    np.testing.assert_allclose(first, arrays["detection_boxes"][:2], atol=1e-5)


@pytest.mark.parametrize("name", WHOLE)
def test_moving_averages_are_taken_where_the_config_asks(name, tmp_path):
    raw, averaged = (
        jaxdet.load(config_file(name, tmp_path, more), weights=SEEDED / WHOLE[name]).variables
        for more in ("", AVERAGES)
    )
    for path, x in flatten_dict(raw).items():  # They were stored as half of each parameter.
        np.testing.assert_array_equal(flatten_dict(averaged)[path], x / (1 + (path[0] == "params")))


@pytest.mark.parametrize("name", WHOLE)
def test_a_classifiers_checkpoint_gives_the_backbone(name, tmp_path):
    config = jaxdet.load_config(config_file(name, tmp_path))
    whole, part = (
        flatten_dict(foreign.initial_weights(SEEDED / path, config).variables)
        for path in (WHOLE[name], BACKBONES[name])
    )
    assert set(part) == {path for path in whole if path[1] == "backbone"}
    assert all((part[path] == whole[path]).all() for path in part)
    with pytest.raises(UserError, match=r"(?s)do not fit.*is absent"):
        jaxdet.load(config_file(name, tmp_path), weights=SEEDED / BACKBONES[name])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("num_classes: 3", "num_classes: 2"), "has 3 classes, and num_classes is 2"),
        (("use_dropout: false", "kernel_size: 3"), "do not fit the config"),
        (("num_layers: 3", "num_layers: 2"), "has layers that the config lacks"),
        (("mobilenet_v1", "mobilenet_v1_keras"), "is TF1's.*does not end in _keras"),
    ],
)
def test_another_models_checkpoint_is_refused(change, message, tmp_path):
    with pytest.raises(UserError, match=message):
        jaxdet.load(config_file("tf1_saved", tmp_path, "", *change), weights=FILES[0])


def test_what_only_training_needs_does_not_stop_a_prediction(tmp_path):
    more = """train_config { data_augmentation_options { autoaugment_image {} } }
    train_config { num_steps: 9 bias_grad_multiplier: 2 } train_input_reader { num_epochs: 1 }
    eval_config { metrics_set: "oid_V2_detection_metrics" }"""
    model = jaxdet.load(config_file("tf1_saved", tmp_path, more), weights=FILES[0])
    assert model.protocols == ("coco",)


@pytest.mark.parametrize(("change", "status"), [((), 0), (("min_depth: 4", "min_depth: 6"), 2)])
def test_check_tries_the_checkpoint(change, status, tmp_path):
    more = f"train_config {{ fine_tune_checkpoint: '{FILES[0]}' }}"
    found, _, err = run("check", f"--config={config_file('tf1_saved', tmp_path, more, *change)}")
    assert (found, "do not fit" in err) == (status, bool(status))


def test_lightnings_files_are_not_taken_for_tensorflows(tmp_path):
    assert locate(write(tmp_path / "last.ckpt", b"PK" * 100)) is None


def test_classes_take_their_names_by_id(tmp_path):
    config = config_file("tf1_saved", tmp_path, "train_input_reader { label_map_path: 'map.txt' }")
    write(
        tmp_path / "map.txt", "item { id: 3 name: 'x' display_name: 'c' }\nitem { id: 1 name: 'a' }"
    )
    assert jaxdet.load(config, weights=FILES[0]).class_names == ("a", "2", "c")
    names = write(tmp_path / "names.txt", "item\nq\nr\n")
    assert jaxdet.load(config, weights=FILES[0], names=names).class_names == ("item", "q", "r")
    with pytest.raises(UserError, match="up to the id 4, and the checkpoint has 3"):
        jaxdet.load(config, weights=FILES[0], names=write(names, "a\nb\nc\nd"))


def test_a_checkpoint_is_found_by_any_of_its_names(tmp_path):
    for name in ("ckpt-9.index", "ckpt-10.index"):
        write(tmp_path / "checkpoint" / name, "")
    prefix = tmp_path / "checkpoint/ckpt-10"
    endings = "", ".index", ".meta", ".data-00001-of-00002"
    for path in (tmp_path, prefix.parent, *(prefix.with_suffix(ending) for ending in endings)):
        assert locate(path) == prefix.with_suffix(".index")
    with pytest.raises(UserError, match="no TensorFlow checkpoint at"):
        jaxdet.load(config_file("tf1_saved", tmp_path), weights=prefix.with_name("ckpt-1"))


@pytest.fixture(scope="module", params=FILES, ids=lambda path: path.name)
def copied(request, tmp_path_factory):
    """A checkpoint's table, all its files with their bytes, and its variables."""
    folder, table = tmp_path_factory.mktemp("checkpoint"), request.param
    files = [shutil.copy(path, folder) for path in sorted(table.parent.glob(f"{table.stem}.*"))]
    files = {folder / path: (folder / path).read_bytes() for path in files}
    return folder / table.name, files, dict(Checkpoint(table))


@given(st.data())
def test_damaged_bytes_give_a_clear_error_or_change_nothing(copied, data):
    table, files, sound = copied
    path = data.draw(st.sampled_from(sorted(files)))
    start = data.draw(st.randoms(use_true_random=True)).randrange(len(files[path]))
    end = start + data.draw(st.sampled_from([0, 1, 1, 4, 100, 10**6]))
    patch = data.draw(st.binary(min_size=1, max_size=4) | st.just(b""))
    path.write_bytes(files[path][:start] + patch + files[path][end:])
    try:
        found, fault = dict(Checkpoint(table)), ""
    except UserError as error:
        fault = str(error)
    finally:
        path.write_bytes(files[path])
    if fault:
        assert fault.startswith(f"Cannot read {table}: ")
    else:  # Only an optimiser's slot, a counter or padding was hit.
        assert found.keys() == sound.keys()
        assert all((found[name] == sound[name]).all() for name in sound)


@settings(max_examples=100)
@given(st.randoms(use_true_random=True))
def test_nonsense_under_a_right_checksum_raises_nothing_else(copied, rng):
    table, files, _ = copied
    content = bytearray(files[table])
    *_, offset, size, _ = leveldb.varints(content, len(content) - 48, 4)
    if rng.random() < 0.8:
        _, handle = rng.choice(list(leveldb.block_rows(files[table], offset, size)))
        offset, size, _ = leveldb.varints(handle, 0, 2)
    for _ in range(rng.choice([1, 2, 30])):
        content[offset + rng.randrange(size + 1)] = rng.choice([0, 127, 255, rng.randrange(256)])
    end = offset + size + 1
    content[end : end + 4] = checksum(bytes(content[offset:end])).to_bytes(4, "little")
    table.write_bytes(content)
    try:
        with contextlib.suppress(UserError):
            assert all(x.dtype == np.float32 for x in Checkpoint(table).values())
    finally:
        table.write_bytes(files[table])


def test_a_flipped_bit_and_a_missing_shard_are_named(tmp_path):
    shutil.copytree(SEEDED / "tf1_saved", tmp_path / "a")
    [shard] = (tmp_path / "a").glob("*.data-*")
    stored, content = Checkpoint(locate(shard)), shard.read_bytes()
    assert any(name.endswith(AVERAGE) for name in stored)
    shard.write_bytes(bytes([content[0] ^ 1]) + content[1:])
    with pytest.raises(UserError, match=r"checksum of BoxPredictor_0/\S+ is wrong"):
        dict(stored)
    shard.unlink()
    with pytest.raises(UserError, match=r"model\.ckpt-7\.data-00000-of-00001 is missing"):
        dict(stored)
