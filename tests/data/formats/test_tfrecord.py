import base64
import gzip
import hashlib
import json

import numpy as np
import pytest
from hypothesis import given, settings

from jaxdet import UserError, open_dataset
from jaxdet.data.dataset import Oddities
from jaxdet.data.formats.label_map import read_label_map
from jaxdet.data.formats.record_files import Spool, TFRecordFile
from jaxdet.data.options import ReadOptions
from tests.exports import (
    OBJECTS,
    Item,
    assert_sound_or_refused,
    damaged,
    described,
    encoded,
    features,
    items,
    label_map,
    records,
    serialized,
)
from tests.references import real_data, recorded, xyxy
from tests.samples import write

CLEAN, MAP = features(Item()), label_map(["dog", "cat"])
TEXT, LABEL, MASK = (f"image/object/{key}" for key in ("class/text", "class/label", "mask"))
BITMAPS = np.zeros((2, 60, 80), np.uint8)
BITMAPS[0, 10:30, 5:30] = BITMAPS[1, 2:20, 40:55] = 1  # The upper half, and the left half.


def without(*keys):
    return {key: values for key, values in CLEAN.items() if key not in keys}


def opened(root, *examples, names=MAP):
    if names:
        write(root / "label_map.pbtxt", names)
    return open_dataset(write(root / "train.record", records(examples)))


SAME = {
    "an empty source_id": CLEAN | {"image/source_id": [""]},
    "a source_id that is no number": CLEAN | {"image/source_id": ["a.png"]},
    "no class text": without(TEXT),
    "no class id": without(LABEL),
    "no size or name": without("image/height", "image/width", "image/filename"),
    "a wrong image/format": CLEAN | {"image/format": ["jpg"]},
}


@pytest.mark.parametrize("form", SAME)
def test_other_spellings_read_the_same(form, tmp_path):
    assert described(opened(tmp_path, SAME[form])) == [OBJECTS]


def test_without_a_label_map_names_come_from_the_records(tmp_path, caplog):
    assert (
        described(opened(tmp_path, without(TEXT), CLEAN, without(LABEL), names="")) == [OBJECTS] * 3
    )
    assert opened(tmp_path, without(LABEL), names="").class_names == ("cat", "dog")
    assert not caplog.text
    assert opened(tmp_path, without(TEXT), names="").class_names == ("1", "2")
    assert "known only by number" in caplog.text


@pytest.mark.parametrize(
    "masks",
    [
        [encoded(m) for m in BITMAPS],
        [encoded(255 * m) for m in BITMAPS],
        BITMAPS.ravel().astype(float).tolist(),
    ],
    ids=["png", "png to 255", "floats"],
)
def test_masks(masks, tmp_path):
    upper, left = opened(tmp_path, CLEAN | {MASK: masks})[0].truth.masks > 127
    np.testing.assert_array_equal([upper.T, left], np.tile(np.arange(56) < 28, (2, 56, 1)))


@pytest.mark.parametrize(
    "path", ["", "train.record", "train.record@3", "train.record-?????-of-00003", "train*"]
)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_shards_patterns_and_gzip(path, pack, tmp_path):
    split = items(6)
    for shard in range(3):
        data = records(map(features, split[2 * shard : 2 * shard + 2]))
        write(tmp_path / f"train.record-{shard:05}-of-00003", pack(data))
    dataset = open_dataset(tmp_path / path)
    for index in (4, 0, 5, 1):
        assert (dataset[index].name, dataset.records[index].file.read()) == split[index][0:3:2]
    (tmp_path / "train.record-00001-of-00003").unlink()
    with pytest.raises(UserError, match="00001-of-00003 is missing"):
        open_dataset(tmp_path / path)


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


TWO = records([CLEAN, CLEAN])
STOP = {
    "record 1: the file is truncated": TWO[:-3],
    "record 2: the file is truncated": TWO + b"\0",
    "record 1: its checksum is wrong": flipped(TWO, len(TWO) - 99),
    "record 1: the checksum of its length": flipped(TWO, len(TWO) // 2 + 5),
    "record 1: the gzip stream": gzip.compress(TWO)[:-60],
    "record 1: .*base64": records(
        [CLEAN, CLEAN | {"image/encoded": [base64.b64encode(Item().image)]}]
    ),
    "record 0 has no image/encoded": records([without("image/encoded")]),
    "record 0 is not a tf.train.Example": records([b"hello"]),
    "record 0: .*has 1 values for 2 boxes": records([CLEAN | {LABEL: [1]}]),
    "record 1: 'dog' has the id 2, but .* gives it 1": records([CLEAN, CLEAN | {LABEL: [2, 1]}]),
    "record 0: the class 'cow' is not in": records([CLEAN | {TEXT: ["dog", "cow"]}]),
    "record 0: the class with the id 0 is not in": records([without(TEXT) | {LABEL: [0, 1]}]),
}


@pytest.mark.parametrize("message", STOP)
def test_faults_name_the_shard_and_the_record(message, tmp_path):
    write(tmp_path / "label_map.pbtxt", MAP)
    with pytest.raises(UserError, match=rf"a\.tfrecord, {message}"):
        open_dataset(write(tmp_path / "a.tfrecord", STOP[message]), skip_missing=True)


def test_texts_that_contradict_one_another_stop_without_a_map_too(tmp_path):
    with pytest.raises(UserError, match="record 1: 'dog' has the id 2, but earlier 'cat'"):
        opened(tmp_path, CLEAN, CLEAN | {LABEL: [2, 1]}, names="")


def test_checksums_are_verified_at_every_read(tmp_path):
    dataset = opened(tmp_path, CLEAN, CLEAN)
    write(tmp_path / "train.record", flipped(TWO, len(TWO) - 99))
    with pytest.raises(UserError, match="record 1: its checksum"):
        dataset[1]


MAPS = {
    "double quotes": MAP.replace("'", '"'),
    "any order": "item { name: 'cat' id: 2 }  # So.\nitem: { name: 'dog', id: 1 }",
    "display_name": "item {id: 1 name: '/m/1' display_name: 'dog'} item {id: 2 name: 'cat'}",
    "background": "item {id: 0 name: 'background'}" + MAP,
    "keypoints": MAP.replace("}", "keypoints { id: 0 label: 'nose' } frequency: RARE }"),
}


@pytest.mark.parametrize("form", MAPS)
@pytest.mark.parametrize("file", ["data/label_map.txt", "training/object-detection.pbtxt"])
def test_label_maps(form, file, tmp_path):
    write(tmp_path / file, MAPS[form])
    assert described(opened(tmp_path / "data", without(TEXT), names="")) == [OBJECTS]


def test_a_label_map_with_gaps(tmp_path):
    dataset = opened(tmp_path, CLEAN | {LABEL: [1, 90]}, names=MAP.replace("2", "90"))
    assert (described(dataset), dataset.class_ids) == ([OBJECTS], dict(dog=1, cat=90))


def test_of_several_label_maps_the_one_that_agrees(tmp_path):
    other = write(tmp_path / "other.pbtxt", label_map(["ant", "bee"]))
    assert opened(tmp_path, CLEAN).class_names == ("dog", "cat")
    with pytest.raises(UserError, match="fits several label maps"):
        opened(tmp_path, without(TEXT))
    assert open_dataset(tmp_path, label_map=other).class_names == ("ant", "bee")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MAP.replace("id: 1", "id: 0"), "item 1: 'dog' has the id 0"),
        (MAP.replace("'dog'", "\u2018dog\u2019"), "line 3, column 8"),
        (MAP.replace("id: 2", "id: 1"), "both have the id 1"),
        (MAP.replace("id: 2", ""), "item 2: it needs both"),
        ("a {" * 5000, "more than 100 deep"),
    ],
    ids=range(5),
)
def test_faults_in_a_label_map(text, message, tmp_path):
    with pytest.raises(UserError, match=rf"label_map\.pbtxt.*{message}"):
        opened(tmp_path, CLEAN, names=text)


@pytest.mark.parametrize(
    ("name", "count", "first"),
    [
        ("mscoco_label_map", 80, "person"),
        ("mscoco_complete_label_map", 90, "person"),
        ("pascal_label_map", 20, "aeroplane"),
        ("oid_v4_label_map", 601, "Tortoise"),
        ("face_person_with_keypoints_label_map", 2, "face"),
    ],
)
def test_real_label_maps(name, count, first):
    path = real_data(f"tfod/label_maps/{name}.pbtxt")
    names = read_label_map(path, ReadOptions(), Oddities()).names
    assert (len(set(names.values())), names[1]) == (count, first)


SMALL = serialized(
    features(Item(image=encoded(np.zeros((60, 80), np.uint8)))) | {MASK: [*map(encoded, BITMAPS)]}
)


@pytest.mark.parametrize(
    ("clean", "name", "pack"),
    [
        (records([SMALL]), "a.record", bytes),
        (gzip.compress(records([SMALL]), mtime=0), "a.record", bytes),
        (SMALL, "a.record", lambda data: records([data])),
        (MAP, "label_map.pbtxt", bytes),
    ],
    ids=["file", "gzip", "example", "label map"],
)
def test_damaged_bytes_give_only_clear_errors(clean, name, pack, tmp_path):
    write(tmp_path / "a.record", records([SMALL]))

    @settings(max_examples=150)
    @given(damaged(clean))
    def check(data):
        write(tmp_path / name, pack(data))
        assert_sound_or_refused(tmp_path)

    check()


def payloads(pattern):
    paths = sorted(recorded("tfod/records").glob(pattern))
    return [data for path in paths for _, data in TFRecordFile(path, Spool()).scan()]


@pytest.mark.reference
@pytest.mark.parametrize("pattern", ["tiny.record", "tiny_gzip.record", "sharded.record-*"])
def test_recorded_files_hold_the_recorded_payloads(pattern):
    expected = json.loads(recorded("tfod/records/expected.json").read_text())["examples"]
    if "sharded" in pattern:
        expected = [example for shard in range(3) for example in expected[shard::3]]
    hashes = [hashlib.sha256(data).hexdigest() for data in payloads(pattern)]
    assert hashes == [example["payload_sha256"] for example in expected]


@pytest.mark.reference
@pytest.mark.parametrize("index", range(len(payloads("tiny.record"))))
def test_examples_agree_with_the_recorded_decoder(index, tmp_path):
    path = write(tmp_path / "one.record", records(payloads("tiny.record")[index : index + 1]))
    with np.load(recorded("tfod/records/expected.npz")) as file:
        expected = {key.split("/")[1]: file[key] for key in file if key.startswith(f"{index}/")}
    dataset = open_dataset(path)
    _, image, truth = dataset[0]
    is_png = dataset.records[0].seen.header.kind == "PNG"
    np.testing.assert_allclose(image, expected["image"].astype(int), atol=0 if is_png else 4)
    boxes = xyxy(expected["groundtruth_boxes"]).reshape(-1, 4)
    np.testing.assert_allclose(truth.boxes / np.tile(image.shape[1::-1], 2), boxes, atol=1e-6)
    for ours, theirs in ("crowd", "groundtruth_is_crowd"), ("difficult", "groundtruth_difficult"):
        assert (
            np.flatnonzero(dataset.objects[ours]).tolist()
            == np.flatnonzero(expected[theirs]).tolist()
        )
    for mask, theirs in zip(dataset.masks(0), expected["groundtruth_instance_masks"], strict=True):
        np.testing.assert_array_equal(mask, theirs)

    # There, an unknown text gives -1 and a text wins over its id. Here both stop the run.
    mapped, written = (
        expected["groundtruth_classes_with_label_map"],
        expected["groundtruth_classes"],
    )
    options = dict(label_map=recorded("tfod/records/label_map.config"))
    if -1 in mapped or (len(written) and (mapped != written).any()):
        with pytest.raises(UserError, match=r"is not in|has the id"):
            open_dataset(path, **options)
    else:
        dataset = open_dataset(path, **options)
        ids = [dataset.class_ids[dataset.class_names[label]] for label in dataset[0].truth.labels]
        assert ids == mapped.tolist()
