"""VOC folders as people really save them."""

import shutil

import numpy as np
import pytest
from hypothesis import given, settings

from jaxdet import UserError, open_dataset
from tests.exports import OBJECTS, PICTURE, assert_sound_or_refused, damaged, described, encoded
from tests.references import real_data
from tests.samples import contents, voc_xml, write, write_voc

CLEAN = voc_xml(OBJECTS)


def one_image(root, xml=CLEAN, image=PICTURE, name="a.png", **options):
    write(root / "a.xml", xml)
    write(root / name, image)
    return open_dataset(root, **options)


def test_a_clean_file(tmp_path):
    dataset = one_image(tmp_path)
    assert (dataset.class_names, described(dataset)) == (("cat", "dog"), [OBJECTS])
    assert dataset[0].name == "a.png"
    np.testing.assert_array_equal(dataset[0].image, PICTURE)


PART = "<part><name>paw</name><bndbox><xmin>1</xmin><xmax>2</xmax></bndbox></part>"
SAME = {
    "crlf": CLEAN.replace("\n", " \r\n\r\n"),
    "utf-8 mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "blank line first": '\n<?xml version="1.0"?>' + CLEAN,
    "fractions": CLEAN.replace(">5<", ">5.0<").replace(
        "</name>", "</name><truncated>0.3</truncated>"
    ),
    "spaces in tags": CLEAN.replace(">dog<", ">\n dog <").replace(">30<", "> 30 <"),
    "tags in another order": CLEAN.replace(
        "<xmin>5</xmin><ymin>10</ymin>", "<ymin>10</ymin><xmin>5</xmin>"
    ),
    "size of zero": voc_xml(OBJECTS, (0, 0)),
    "no size": voc_xml(OBJECTS, None),
    "parts": voc_xml([(*OBJECTS[0], PART), OBJECTS[1]]),
}


@pytest.mark.parametrize("form", SAME)
def test_other_spellings_read_the_same(form, tmp_path):
    assert described(one_image(tmp_path, SAME[form])) == [OBJECTS]


STOP = {
    "is empty": " ",
    "not sound XML.*line 3": CLEAN.replace("</name>", "", 1),
    "save it as UTF-8": CLEAN.replace("dog", "chèvre").encode("cp1252"),
    "object 1: <bndbox/xmin> is '5,5'": CLEAN.replace(">5<", ">5,5<"),
    "object 2: <bndbox/xmin> is 'nan'": CLEAN.replace(">40<", ">nan<"),
    "object 1: it has no <name>": CLEAN.replace("dog", ""),
    "<difficult> is 'maybe'": voc_xml([(*OBJECTS[0], "<difficult>maybe</difficult>")]),
    "is 160x120, but .* is 80x60": voc_xml(OBJECTS, (120, 160)),
    "width and height": voc_xml([("a", (50, 40, 10, 10)), ("a", (60, 30, 15, 20))]),
    "shares of the image": voc_xml([("a", (0.1, 0.2, 0.5, 0.9))]),
    "more than 100 deep": CLEAN.replace("stale.jpg", "<a>" * 200 + "</a>" * 200),
}


@pytest.mark.parametrize("message", STOP)
def test_faults_name_the_file_and_the_cause(message, tmp_path):
    with pytest.raises(UserError, match=rf"(?s)a\.xml.*{message}"):
        one_image(tmp_path, STOP[message])


@settings(max_examples=150)
@given(damaged(CLEAN))
def test_damaged_bytes_give_only_clear_errors(pictured, data):
    assert_sound_or_refused(write(pictured / "a.xml", data).parent)


def test_difficult_and_the_pixel_origin(tmp_path):
    xml = voc_xml([("a", (0, 1, 10, 10), "<difficult>1</difficult>"), ("a", (5, 5, 5, 5))])
    truth = one_image(tmp_path, xml, pixel_origin=1)[0].truth
    assert (truth.boxes.tolist(), truth.ignore.tolist()) == (
        [[0, 0, 10, 10], [4, 4, 5, 5]],
        [True, False],
    )


def test_missing_and_damaged_images(tmp_path, caplog):
    write_voc(tmp_path)
    (tmp_path / "JPEGImages/train0.png").unlink()
    write(tmp_path / "JPEGImages/train1.png", encoded(PICTURE, "JPEG")[:1500])
    write(tmp_path / "JPEGImages/train2.png", b"")
    with pytest.raises(UserError, match=r"(?s)3 of 8 .*train0.*train1.*train2.*skip_missing"):
        open_dataset(tmp_path)
    assert len(open_dataset(tmp_path, skip_missing=True)) == 5
    assert "missing or unreadable: 3" in caplog.text
    assert len(open_dataset(tmp_path, "val")) == 3


LISTS = {
    "windows": "train0\r\n\r\ntrain1 ".encode("utf-16"),
    "file names": "train0.png\ntrain1.png",
    "foreign paths": "C:\\data\\JPEGImages\\train0.png\n/home/me/train1.png\n",
    "a name twice": "train0\ntrain1\ntrain0\n",
}


@pytest.mark.parametrize("form", LISTS)
def test_split_lists(form, tmp_path):
    write(write_voc(tmp_path) / "ImageSets/Main/train.txt", LISTS[form])
    write(tmp_path / "ImageSets/Main/red_train.txt", "train0  1\ntrain1 -1\n")
    assert [example.name for example in open_dataset(tmp_path)] == [
        "JPEGImages/train0.png",
        "JPEGImages/train1.png",
    ]
    with pytest.raises(UserError, match=r"Choose from: train, val\."):
        open_dataset(tmp_path, "red_train")


@pytest.mark.parametrize(
    ("xml", "image"),
    [
        ("{}/猫 é.b.xml", "{}/猫 é.b.JPG"),
        ("{}/labels/a.xml", "{}/images/a.png"),
        ("xmls/{}/a.xml", "images/{}/a.png"),
        ("{}/a.png.xml", "{}/a.png"),
        ("{}_labels/a.xml", "{}_images/a.png"),
        ("{}2017/a.xml", "{}2017/a.png"),
    ],
)
def test_split_folders_with_the_same_stems(xml, image, tmp_path):
    for shade, split in enumerate(["train", "valid"]):
        write(tmp_path / xml.format(split), voc_xml(OBJECTS[shade : shade + 1]))
        write(tmp_path / image.format(split), np.full_like(PICTURE, 200 * shade))
    write(tmp_path / "train/._a.xml", b"\0\5\26\7")
    write(tmp_path / "project.xml", "<project/>")
    before = contents(tmp_path)
    for shade, split in enumerate(["train", "val"]):
        dataset = open_dataset(tmp_path, split)
        assert (dataset.class_names, described(dataset)) == (("cat", "dog"), [[OBJECTS[shade]]])
        assert dataset[0].image.max() == 200 * shade
    assert contents(tmp_path) == before


def test_two_years_together(tmp_path):
    write_voc(tmp_path / "VOC2007", [("trainval", 2), ("test", 1)])
    write_voc(tmp_path / "VOC2012", [("trainval", 3)])
    shutil.copytree(tmp_path / "VOC2012/JPEGImages", tmp_path / "VOC2012/SegmentationClass")
    names = [example.name for example in open_dataset(tmp_path, "trainval")]
    assert names == [
        f"VOC{year}/JPEGImages/trainval{i}.png"
        for year, n in ((2007, 2), (2012, 3))
        for i in range(n)
    ]
    assert len(open_dataset(tmp_path, "VOC2007/trainval")) == 2


def test_a_missing_image_is_not_taken_from_another_split(tmp_path):
    for path, content in {"train/0.xml": CLEAN, "val/0.xml": CLEAN, "val/0.png": PICTURE}.items():
        write(tmp_path / path, content)
    with pytest.raises(UserError, match=r"no image for .*train/0\.xml"):
        open_dataset(tmp_path)


def test_a_list_may_name_sub_folders(tmp_path):
    for camera, row in zip(("cam1", "cam2"), OBJECTS, strict=True):
        write(tmp_path / f"Annotations/{camera}/0.xml", voc_xml([row]))
        write(tmp_path / f"JPEGImages/{camera}/0.png", PICTURE)
    write(tmp_path / "ImageSets/Main/train.txt", "cam2/0\ncam1\\0.png")
    write(tmp_path / "ImageSets/Main/val.txt", "cam3/0")
    assert described(open_dataset(tmp_path)) == [OBJECTS[1:], OBJECTS[:1]]
    with pytest.raises(UserError, match="no image for cam3/0"):
        open_dataset(tmp_path, "val")


def test_a_turned_tiff_has_one_frame(tmp_path):
    data = encoded(PICTURE, "TIFF", tiffinfo={0x0112: 6})
    dataset = one_image(tmp_path, voc_xml(OBJECTS[:1], None), data, "a.tif")
    assert dataset[0].image.shape[:2] == dataset.records[0].size == (80, 60)


@pytest.mark.parametrize("options", [dict(skip_mising=True), dict(pixel_origin=7)])
def test_wrong_options(options, tmp_path):
    with pytest.raises(UserError, match=next(iter(options))):
        one_image(tmp_path, **options)


def test_two_images_with_one_stem(tmp_path):
    write(tmp_path / "a.jpg", PICTURE)
    with pytest.raises(UserError, match="either could be meant"):
        one_image(tmp_path)


def test_bccd_has_its_published_counts():
    splits = {
        name: open_dataset(real_data("bccd"), name, pixel_origin=1)
        for name in ("train", "val", "test")
    }
    assert [len(split) for split in splits.values()] == [205, 87, 72]
    labels = np.concatenate([split.objects["label"] for split in splits.values()])
    assert dict(zip(splits["val"].class_names, np.bincount(labels), strict=True)) == dict(
        Platelets=361, RBC=4155, WBC=372
    )
