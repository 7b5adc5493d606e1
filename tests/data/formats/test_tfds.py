"""Sets that TFDS itself prepares, with the features of its `voc` and `coco`."""

import importlib.util
import io
import json
import shutil
import sys

import numpy as np
import pytest
import tensorflow_datasets.public_api as tfds
from array_record.python.array_record_module import ArrayRecordReader
from hypothesis import given

from jaxdet import UserError, open_dataset
from tests.exports import (
    OBJECTS,
    PICTURE,
    Item,
    assert_sound_or_refused,
    damaged,
    described,
    records,
)
from tests.samples import write


class PetsOfOurOwn(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.2.0")
    BUILDER_CONFIGS = (tfds.core.BuilderConfig(name="voc"), tfds.core.BuilderConfig(name="coco"))

    def _extras(self):
        """Of the image, and of an object."""
        if self.builder_config.name == "voc":
            return {}, dict(is_truncated=np.bool_, is_difficult=np.bool_)
        return {"image/id": np.int64}, dict(id=np.int64, area=np.int64, is_crowd=np.bool_)

    def _info(self):
        image, objects = self._extras()
        objects |= dict(
            bbox=tfds.features.BBoxFeature(),
            label=tfds.features.ClassLabel(names=["cat", "dog", "emu"]),
        )
        features = {"image": tfds.features.Image(), "image/filename": tfds.features.Text()}
        features = tfds.features.FeaturesDict(
            features | image | dict(objects=tfds.features.Sequence(objects))
        )
        return tfds.core.DatasetInfo(builder=self, features=features)

    def _split_generators(self, dl_manager):
        return dict(train=self._generate_examples(5), validation=self._generate_examples(1))

    def _generate_examples(self, count):
        image, more = self._extras()
        for number in range(count):
            objects = [
                dict(label=name, bbox=tfds.features.BBox(y1 / 60, x1 / 80, y2 / 60, x2 / 80))
                | {key: kind(row) for key, kind in more.items()}
                for row, (name, (x1, y1, x2, y2)) in enumerate(OBJECTS if number < 4 else [])
            ]
            fields = {"image": io.BytesIO(Item().image), "image/filename": f"{number}.png"}
            yield number, fields | dict.fromkeys(image, 70 + number) | dict(objects=objects)


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TFDS_DATA_DIR", str(folder := tmp_path_factory.mktemp("tfds")))
        for config in ("voc", "coco"):
            open_dataset(f"tfds:pets_of_our_own/{config}")  # Which prepares it.
        yield folder


def as_tfrecord(folder):
    """TFDS needs TensorFlow to write these, but they hold the same examples."""
    for path in list(folder.glob("*.array_record-*")):
        data = records(ArrayRecordReader(str(path)).read_all())
        write(path.with_name(path.name.replace("array_record", "tfrecord")), data)
        path.unlink()
    info = folder / "dataset_info.json"
    write(info, info.read_text().replace("array_record", "tfrecord"))


@pytest.mark.parametrize("layout", ["voc", "coco"])
@pytest.mark.parametrize(
    "change", [lambda folder: None, as_tfrecord], ids=["array_record", "tfrecord"]
)
def test_prepared_folders(layout, change, data_dir, tmp_path, caplog):
    change(shutil.copytree(data_dir / f"pets_of_our_own/{layout}", tmp_path / "copy") / "1.2.0")
    for path in ("copy", "copy/1.2.0"):
        dataset = open_dataset(tmp_path / path)
        assert (dataset.class_names, described(dataset)) == (
            ("cat", "dog", "emu"),
            [OBJECTS] * 4 + [[]],
        )
    assert (dataset[0].truth.ignore.tolist(), caplog.text) == ([False, True], "")
    assert dataset.records[3].id == (73 if layout == "coco" else None)
    np.testing.assert_array_equal(open_dataset(tmp_path, "val")[0].image, PICTURE)
    assert "tensorflow" not in sys.modules


@pytest.mark.parametrize(("request_", "id"), [("", None), ("/coco", 70), ("/coco:1.*.*", 70)])
def test_by_name(request_, id, data_dir):
    assert open_dataset(f"tfds:pets_of_our_own{request_}").records[0].id == id


@pytest.mark.parametrize(
    ("name", "message"),
    [
        pytest.param(
            "voc/2007",
            r"(?s)needs TensorFlow.*\.\[tfds\]",
            marks=pytest.mark.skipif(
                bool(importlib.util.find_spec("tensorflow")), reason="it would download VOC"
            ),
        ),
        ("no_such_set", "nor in the TFDS catalogue"),
        ("huggingface:cppe5", "as tfds:NAME"),
        ("pets_of_our_own/yolo", "could not be prepared"),
    ],
)
def test_names_that_cannot_be_had(name, message, data_dir):
    with pytest.raises(UserError, match=message):
        open_dataset(f"tfds:{name}")


def test_two_sets_in_one_folder(data_dir):
    with pytest.raises(UserError, match="several prepared datasets"):
        open_dataset(data_dir)


@pytest.fixture
def folder(data_dir, tmp_path):
    return shutil.copytree(data_dir / "pets_of_our_own/voc/1.2.0", tmp_path / "copy")


def test_a_module_that_the_folder_names_is_not_imported(folder, tmp_path, monkeypatch):
    write(tmp_path / "planted.py", "")
    monkeypatch.syspath_prepend(tmp_path)
    write(folder / "features.json", json.dumps({"pythonClassName": "planted.Feature"}))
    assert len(open_dataset(folder)) == 5
    assert "planted" not in sys.modules


def test_a_lost_shard(folder):
    next(folder.glob("*-train.*")).unlink()
    with pytest.raises(UserError, match="'train' has 5 examples, but its shards hold 0"):
        open_dataset(folder)


@pytest.mark.parametrize("pattern", ["*-train.*", "dataset_info.json"])
def test_damaged_bytes_give_only_clear_errors(pattern, folder):
    [path] = folder.glob(pattern)

    @given(damaged(path.read_bytes()))
    def check(data):
        write(path, data)
        assert_sound_or_refused(folder)

    check()
