import itertools
import json

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image
from pycocotools.coco import COCO

from jaxdet import open_dataset
from jaxdet.data.masks import as_bitmap
from tests.exports import OBJECTS, PICTURE, Item, described, encoded, export
from tests.references import real_data
from tests.samples import contents, run, voc_xml, write

WRITTEN = ["coco", "voc", "yolo", "tfrecord", "tfds"]
LOPSIDED = [("a \"b\" <c> & 'é': 猫", (3.25, 11.5, 71.75, 24))]


def converted(source, form, output, *flags):
    status, _, errors = run(
        "convert", f"--input={source}", f"--format={form}", f"--output={output}", *flags
    )
    assert status == 0, errors
    return output


@pytest.fixture(scope="module")
def firsts(tmp_path_factory):
    root = tmp_path_factory.mktemp("firsts")
    source = export(
        "coco", root / "source", [Item(objects=LOPSIDED), Item("b.png", [])], val=[Item()]
    )
    quoted = LOPSIDED[0][0].replace('"', '""')
    export(
        "csv",
        root / "csv",
        [Item(objects=[(f'"{quoted}"', LOPSIDED[0][1])]), Item("b.png", [])],
        val=[Item()],
    )
    return {form: converted(source, form, root / form) for form in WRITTEN} | {"csv": root / "csv"}


@pytest.mark.parametrize(("first", "second"), [*itertools.product([*WRITTEN, "csv"], WRITTEN)])
def test_a_lopsided_box_survives_every_pair(first, second, firsts, tmp_path, caplog):
    output = converted(firsts[first], second, tmp_path / "Out 2")
    train, val = open_dataset(output), open_dataset(output, "val")
    assert (described(train), described(val)) == ([LOPSIDED, []], [OBJECTS])
    assert train.records[0].file.read() == Item().image
    assert not caplog.text


def test_other_tools_read_what_is_written(firsts):
    [annotation] = COCO(firsts["coco"] / "annotations/instances_train.json").anns.values()
    assert (annotation["id"], annotation["bbox"]) == (1, [3.25, 11.5, 68.5, 12.5])
    row = np.loadtxt(firsts["yolo"] / "labels/train/a.txt")
    np.testing.assert_allclose(row, [0, 37.5 / 80, 17.75 / 60, 68.5 / 80, 12.5 / 60])
    assert described(open_dataset(firsts["yolo"] / "obj.data", "valid")) == [OBJECTS]
    [example] = tfds.builder_from_directory(firsts["tfds"] / "tfds/1.0.0").as_data_source("val")
    np.testing.assert_array_equal(example["image"], PICTURE)
    np.testing.assert_allclose(
        example["objects"]["bbox"][0], [10 / 60, 5 / 80, 50 / 60, 30 / 80], 1e-6
    )


@pytest.mark.parametrize("form", ["coco", "tfrecord", "tfds"])
def test_masks_crowds_and_ids_survive(form, tmp_path):
    source = real_data("coco_sample")
    back = converted(converted(source, form, tmp_path / "a", "--split=val"), "coco", tmp_path / "b")
    ours, theirs = open_dataset(back, "val"), COCO(source / "annotations/instances_val2017.json")
    assert {record.id for record in ours.records} == set(theirs.imgs)
    assert form == "tfds" or ours.class_ids["toothbrush"] == 90
    for index, record in enumerate(ours.records):
        rows = zip(ours.rows(index), ours.masks(index), theirs.imgToAnns[record.id], strict=True)
        for row, mask, annotation in rows:
            np.testing.assert_array_equal(
                as_bitmap(mask, record.size), theirs.annToMask(annotation)
            )
            assert (row["crowd"], row["area"]) == (
                annotation["iscrowd"],
                pytest.approx(annotation["area"]),
            )


@pytest.mark.parametrize("form", WRITTEN)
def test_ignore_regions_stay_or_their_loss_is_told(form, tmp_path):
    write(tmp_path / "in/a.png", PICTURE)
    write(tmp_path / "in/a.xml", voc_xml([OBJECTS[0], (*OBJECTS[1], "<difficult>1</difficult>")]))
    _, _, errors = run(
        "convert", f"--input={tmp_path}/in", f"--format={form}", f"--output={tmp_path}/out"
    )
    ignore = open_dataset(tmp_path / "out")[0].truth.ignore.tolist()
    assert ignore == ([False] if form == "yolo" else [False, True])
    assert ("no place for ignore regions. Left out: 1" in errors) == (form == "yolo")


@pytest.mark.parametrize("form", WRITTEN)
def test_awkward_names_and_turned_images(form, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    names = ["A.png", "a.jpg", "..", "classes.png", "a.jpg.png", "", "x\0\n:*"]
    split = [
        Item(objects=[("dog", (1, 1, 9, 9 + i))], written=name) for i, name in enumerate(names)
    ]
    split.append(Item("t.jpg", OBJECTS[:1], encoded(PICTURE, "JPEG", exif=exif)))
    source = export("tfrecord", tmp_path / "in", split)
    before, after = (
        open_dataset(source),
        open_dataset(converted(source, form, tmp_path / "out"), exif_rotation=True),
    )
    assert sorted(described(after)) == sorted(described(before))
    assert sorted(e.image.tobytes() for e in after) == sorted(e.image.tobytes() for e in before)
    assert {path.name for path in tmp_path.iterdir()} == {"in", "out"}


def test_a_configs_choices_apply(blocks, tmp_path):
    choices = "--config.data.divide=0.7,0.3", "--config.data.classes=red", "--config=ssd"
    fields = json.loads(
        (
            converted(blocks, "coco", tmp_path, *choices) / "annotations/instances_val.json"
        ).read_text()
    )
    assert ([c["name"] for c in fields["categories"]], len(fields["images"])) == (["red"], 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--input={}/in", "--output={}/in/train"], "not an empty folder"),
        (["--input={}/in", "--output={}/in/new"], "inside the dataset"),
        (["--input={}/in", "--output={}/out", "--split=test"], "no split 'test'"),
        (["--input={}/in", "--output={}/out", "--config.data.rename=dog=\x01"], "XML cannot hold"),
        (["--output={}/out"], "give --input"),
    ],
)
def test_a_mistake_writes_nothing(flags, message, tmp_path):
    before = contents(export("csv", tmp_path / "in").parent)
    status, _, errors = run("convert", "--format=voc", *(flag.format(tmp_path) for flag in flags))
    assert (status, message in errors) == (2, True), errors
    assert (contents(tmp_path), [*tmp_path.iterdir()]) == (before, [tmp_path / "in"])
