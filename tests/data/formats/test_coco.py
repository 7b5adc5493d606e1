import json

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from jaxdet import UserError, open_dataset
from tests.exports import (
    OBJECTS,
    PICTURE,
    Item,
    assert_sound_or_refused,
    coco_fields,
    damaged,
    described,
)
from tests.references import real_data
from tests.samples import write

TRIANGLE = [5, 10, 30, 10, 5, 50]  # The upper left half of the dog's box.
[RLE] = coco_mask.frPyObjects([TRIANGLE], 60, 80)


def opened(root, change=lambda fields: None, name="train.json", **options):
    fields = coco_fields([Item()])
    change(fields)
    write(root / "a.png", PICTURE)
    write(root / name, json.dumps(fields))
    return open_dataset(root, **options)


def each(key, **changes):
    """Sets fields in every entry of a list, from a value for each. `...` removes the field."""

    def change(fields):
        for field, values in changes.items():
            for entry, value in zip(fields[key], values, strict=False):
                entry.pop(field) if value is ... else entry.update({field: value})

    return change


def both(*changes):
    return lambda fields: [change(fields) for change in changes]


def roboflow(parent):
    def change(fields):
        for category in fields["categories"]:
            category["supercategory"] = parent
        fields["categories"].insert(0, dict(id=0, name=parent, supercategory="none"))

    return change


SAME = {
    "ids with gaps": both(each("categories", id=[3, 90]), each("annotations", category_id=[3, 90])),
    "ids from 0": both(each("categories", id=[0, 1]), each("annotations", category_id=[0, 1])),
    "an unused parent": roboflow("animals"),
    "a parent with a class's name": roboflow("dog"),
    "annotation ids of 0, repeated": each("annotations", id=[0, 0]),
    "ids over 32 bits": both(
        each("images", id=[2**40]), each("annotations", id=[2**70, 9], image_id=[2**40] * 2)
    ),
    "string image ids": both(each("images", id=["a"]), each("annotations", image_id="aa")),
    "ids with a point": both(each("images", id=[1.0]), each("categories", id=[1.0, 2.0])),
    "ids of mixed types": each("annotations", image_id=["1", 1.0], category_id=[1.0, "2"]),
    "no info, iscrowd or area": both(
        lambda fields: fields.pop("info"),
        each("annotations", iscrowd=[..., None], area=[..., None]),
    ),
    "no size": each("images", height=[...], width=[None]),
    "numbers as text": each("annotations", bbox=[["5", "10", "25.0", "40"]], iscrowd=["0", False]),
    "a mask and no box": each("annotations", bbox=[[]], segmentation=[[TRIANGLE]]),
    "empty masks": each("annotations", segmentation=[[[]], None]),
    "LVIS's address": each("images", file_name=[...], coco_url=["http://example.org/val/a.png"]),
    "100 deep": lambda fields: fields.update(info=json.loads("[" * 99 + "]" * 99)),
}


@pytest.mark.parametrize("form", SAME)
def test_other_spellings_read_the_same(form, tmp_path, caplog):
    dataset = opened(tmp_path, SAME[form])
    assert (dataset.class_names, described(dataset), caplog.text) == (("dog", "cat"), [OBJECTS], "")


def test_the_files_ids_are_kept(tmp_path):
    assert opened(tmp_path, SAME["ids with gaps"]).class_ids == dict(dog=3, cat=90)


def test_a_class_with_no_object_stays_and_namesakes_stay_apart(tmp_path, caplog):
    more = [dict(id=7, name="bird", supercategory="bird"), dict(id=12, name="dog")]
    dataset = opened(tmp_path, lambda fields: fields["categories"].extend(more))
    assert dataset.class_names == ("dog", "cat", "bird", "dog (2)")
    assert "repeat a name" in caplog.text


def test_an_absent_parent_is_not_a_class_called_none(tmp_path):
    dataset = opened(tmp_path, lambda fields: fields["categories"].append(dict(id=7, name="None")))
    assert dataset.class_names == ("dog", "cat", "None")


def run_lengths():
    pixels = coco_mask.decode(RLE).ravel("F")
    return np.diff([0, *(1 + np.flatnonzero(np.diff(pixels))), len(pixels)]).tolist()


MASKS = {
    "nested": [TRIANGLE],
    "flat": TRIANGLE,
    "points": np.reshape(TRIANGLE, (-1, 2)).tolist(),
    "nested points": [np.reshape(TRIANGLE, (-1, 2)).tolist()],
    "overlapping parts": [TRIANGLE, [6, 11, 20, 11, 6, 30]],
    "compressed": dict(size=[60, 80], counts=RLE["counts"].decode()),
    "uncompressed": dict(size=[60, 80], counts=run_lengths()),
}


@pytest.mark.parametrize("form", MASKS)
def test_masks(form, tmp_path):
    truth = opened(tmp_path, each("annotations", segmentation=[MASKS[form]]))[0].truth
    expected = np.add.outer(np.arange(56), np.arange(56)) < 55.5
    assert ((truth.masks[0] > 127) == expected).mean() > 0.98
    assert not truth.masks[1].any()


@pytest.mark.parametrize("form", ["nested", "compressed"])
def test_an_absent_area_is_the_masks(form, tmp_path):
    change = each("annotations", segmentation=[MASKS[form]], area=[..., ...])
    np.testing.assert_allclose(opened(tmp_path, change)[0].truth.areas, [500, 540], rtol=0.02)


def test_a_polygon_of_two_points_is_dropped(tmp_path, caplog):
    outlines = [[[1, 1, 9, 9], TRIANGLE], [[40, 2, 70, 20]]]
    dataset = opened(tmp_path, each("annotations", segmentation=outlines))
    assert described(dataset) == [OBJECTS]
    assert (dataset[0].truth.masks > 127).mean((1, 2)) == pytest.approx([0.5, 0], abs=0.02)
    assert "under three points: 2 (a.png)" in caplog.text


def test_a_damaged_mask_is_dropped(tmp_path, caplog):
    outlines = [dict(size=[6, 8], counts=[48]), dict(size=[60, 80], counts=[10**6])]
    assert opened(tmp_path, each("annotations", segmentation=outlines))[0].truth.masks is None
    assert "masks dropped as damaged, or as not of their image's size: 2" in caplog.text


def test_masks_are_not_read_from_a_file_that_has_changed(tmp_path):
    dataset = opened(tmp_path, each("annotations", segmentation=[[TRIANGLE]]))
    opened(tmp_path)
    with pytest.raises(UserError, match="has changed"):
        dataset[0]


def test_crowds_are_ignore_regions(tmp_path):
    assert opened(tmp_path, each("annotations", iscrowd=[0, 1]))[0].truth.ignore.tolist() == [0, 1]


def corners(fields):
    fields["annotations"] = [
        dict(image_id=1, category_id=1, bbox=[30 + i, 30, 72 + i, 55]) for i in range(12)
    ]


STOP = {
    "every object is marked as a crowd": each("annotations", iscrowd=[1, 1]),
    r"annotations\[1\]: its `image_id` is 7": each("annotations", image_id=[1, 7]),
    r"annotations\[0\]: its `category_id` is 0": each("annotations", category_id=[0]),
    r"annotations\[1\]: it needs a `bbox`": each("annotations", bbox=[[1, 1, 2, 2], [1, 2, 3]]),
    r"annotations\[1\]: Expected `float`.*bbox\[0\]": each(
        "annotations", bbox=[[1] * 4, ["x"] * 4]
    ),
    r"images\[0\]: it has no `file_name`": each("images", file_name=[...]),
    "category_id 1 is listed twice": each("categories", id=[1, 1]),
    "no list of `categories`": lambda fields: fields.pop("categories"),
    "line 1 is not sound JSON": each("annotations", area=[float("nan")]),
    "more than 100 deep": lambda fields: fields.update(info=json.loads("[" * 101 + "]" * 101)),
    "Is it x1, y1, x2, y2": corners,
}


@pytest.mark.parametrize("message", STOP)
def test_faults_name_the_file_and_the_cause(message, tmp_path):
    with pytest.raises(UserError, match=rf"(?s)train\.json.*{message}"):
        opened(tmp_path, STOP[message])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"images": [{"id": 1, "fi', "not sound JSON"),
        ("", "not sound JSON"),
        ('{"images": [], "annotations": ' + "[" * 10**5, "more than 100 deep"),
    ],
    ids=["cut short", "empty", "deep"],
)
def test_a_damaged_split_is_not_passed_over(text, message, tmp_path):
    write(tmp_path / "val.json", text)
    with pytest.raises(UserError, match=rf"val\.json.*{message}"):
        opened(tmp_path)


def test_the_official_layout(tmp_path, caplog):
    for shade, split in enumerate(["train2017", "val2017"]):
        write(tmp_path / f"images/{split}/a.png", np.full_like(PICTURE, shade))
        for kind in ("instances", "person_keypoints"):
            write(tmp_path / f"annotations/{kind}_{split}.json", json.dumps(coco_fields([Item()])))
        write(tmp_path / f"annotations/captions_{split}.json", '{"images": [], "annotations": []}')
    for shade, split in enumerate(["train", "val"]):
        [example] = open_dataset(tmp_path, split)
        assert (example.image.max(), caplog.text) == (shade, "")


def test_roboflows_layout(tmp_path):
    for shade, split in enumerate(["train", "valid", "test"]):
        opened(tmp_path / split, roboflow("pets"), "_annotations.coco.json")
        write(tmp_path / split / "a.png", np.full_like(PICTURE, shade))
    write(tmp_path / "package.json", '{"name": "x"}')
    shades = [open_dataset(tmp_path, split)[0].image.max() for split in ("train", "val", "test")]
    assert shades == [0, 1, 2]


def _with_masks():
    fields = coco_fields([Item()])
    each("annotations", segmentation=[MASKS["nested"], MASKS["compressed"]])(fields)
    return json.dumps(fields)


@settings(max_examples=300)
@given(damaged(_with_masks()))
def test_damaged_bytes_give_only_clear_errors(pictured, data):
    assert_sound_or_refused(write(pictured / "train.json", data))


@pytest.mark.parametrize("split", ["train", "val"])
def test_real_annotations_agree_with_pycocotools(split):
    root = real_data("coco_sample")
    dataset, oracle = (
        open_dataset(root, split),
        COCO(root / f"annotations/instances_{split}2017.json"),
    )
    overlaps = []
    for record, (_, _, truth) in zip(dataset.records, dataset, strict=True):
        theirs = oracle.imgToAnns[record.id]
        ids = [dataset.class_ids[dataset.class_names[label]] for label in truth.labels]
        assert ids == [annotation["category_id"] for annotation in theirs]
        for row, annotation in enumerate(theirs):
            x, y, width, height = annotation["bbox"]
            np.testing.assert_allclose(truth.boxes[row], [x, y, x + width, y + height], atol=0.02)
            assert (truth.ignore[row], truth.areas[row]) == (
                annotation["iscrowd"],
                annotation["area"],
            )
            onto = [
                [width / 56, 0, x + width / 112 - 0.5],
                [0, height / 56, y + height / 112 - 0.5],
            ]
            pasted = cv2.warpAffine(truth.masks[row], np.array(onto), record.size[::-1]) > 127
            mask = oracle.annToMask(annotation) > 0
            overlaps.append((pasted & mask).sum() / (pasted | mask).sum())
    assert min(overlaps) > 0.75
    assert np.mean(overlaps) > 0.95
