"""Files as they really arrive: what holds for every format, and for images."""

import os
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from jaxdet import UserError, open_dataset
from jaxdet.data import cache, soundness
from jaxdet.data.splits import Splits
from tests.exports import OBJECTS, PICTURE, WRITERS, Item, described, encoded, export, items
from tests.references import real_data
from tests.samples import contents, tiny_ssd, write

every_format = pytest.mark.parametrize("form", WRITERS)
TEXTS = (".xml", ".json", ".txt", ".csv", ".pbtxt")
RESAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-8 mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "trailing spaces": lambda text: text.replace("\n", " \t\n").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
}


def resave(root, how):
    for path in [path for path in root.rglob("*") if path.suffix in TEXTS]:
        path.write_bytes(how(path.read_text(encoding="utf-8")))


@every_format
def test_a_clean_export_is_read_and_not_written_to(form, tmp_path, caplog):
    before = contents(export(form, tmp_path))
    dataset = open_dataset(tmp_path)
    assert (described(dataset), caplog.text) == ([OBJECTS], "")
    np.testing.assert_array_equal(dataset[-1].image, PICTURE)
    assert contents(tmp_path) == before


@every_format
@pytest.mark.parametrize("how", RESAVED)
def test_line_endings_marks_and_spaces(form, how, tmp_path):
    resave(export(form, tmp_path), RESAVED[how])
    assert described(open_dataset(tmp_path)) == [OBJECTS]


@every_format
def test_any_script_in_classes_and_paths(form, tmp_path):
    objects = [("chèvre grise", OBJECTS[0][1]), ("猫", OBJECTS[1][1])]
    root = export(form, tmp_path / "données 数据 [1]", [Item("é 猫.a.b.JPG", objects)])
    dataset = open_dataset(root)
    assert described(dataset) == [objects]
    assert dataset[0].name.endswith("é 猫.a.b.JPG")


@every_format
def test_a_legacy_code_page_stops(form, tmp_path):
    export(form, tmp_path, [Item(objects=[("chèvre", (1, 1, 9, 9))])])
    resave(tmp_path, lambda text: text.encode("cp1252"))
    with pytest.raises(UserError, match=r"(?i)save it as UTF-8"):
        open_dataset(tmp_path)


@every_format
@pytest.mark.parametrize("written", ["train\\a.png", "C:\\Users\\me\\x\\a.png", "/home/me/x/a.png"])
def test_another_machines_paths(form, written, tmp_path):
    dataset = open_dataset(export(form, tmp_path, [Item(written=written)]))
    assert described(dataset) == [OBJECTS]
    assert dataset[0].name in ("train/a.png", "a.png")


@pytest.mark.parametrize("form", ["voc", "coco", "yolo", "csv"])
def test_a_foreign_path_to_a_name_that_is_not_unique_stops(form, tmp_path):
    export(form, tmp_path, [Item("one/a.png", written="C:\\x\\a.png")])
    for path in list(tmp_path.glob("train/one/*")):
        write(tmp_path / "train/two" / path.name, path.read_bytes())
    with pytest.raises(UserError, match="either could be meant"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("form", ["coco", "yolo", "csv"])
def test_a_lost_image_is_not_taken_from_another_split(form, tmp_path, caplog):
    export(form, tmp_path, [Item("0.png", image=None), Item("1.png")], val=[Item("0.png")])
    with pytest.raises(UserError, match=r"(?s)1 of 2 images.*0\.png"):
        open_dataset(tmp_path)
    assert "only in another split's folder: 1" in caplog.text
    assert len(open_dataset(tmp_path, image_root=tmp_path)) == 2


@every_format
def test_odd_boxes_are_mended_and_counted(form, tmp_path, caplog):
    odd = [("dog", (-4, 5, 90, 20)), ("dog", (7, 7, 7, 7)), OBJECTS[0], ("Dog", (1, 1, 9, 9))]
    dataset = open_dataset(export(form, tmp_path, [Item(objects=OBJECTS + odd)]))
    assert described(dataset) == [[*OBJECTS, ("dog", (0, 5, 80, 20)), ("Dog", (1, 1, 9, 9))]]
    for text in "clipped to their image: 1 (", "no area: 1", "repeats: 1", "case or spacing: 1":
        assert text in caplog.text


@every_format
def test_sizes_taken_for_corners_stop(form, tmp_path):
    export(form, tmp_path, [Item(objects=[("a", (50, 40, 10, 10)), ("a", (60, 30, 15, 20))])])
    with pytest.raises(UserError, match=r"(?s)2 of 2 boxes.*width and height"):
        open_dataset(tmp_path)


@every_format
def test_shares_for_pixels_or_the_reverse_stop(form, tmp_path):
    is_relative = form in ("yolo", "tfrecord")
    box = (400, 600, 2400, 3000) if is_relative else (0.1, 0.2, 0.5, 0.9)
    export(form, tmp_path, [Item(objects=[("a", box)])])
    with pytest.raises(UserError, match="Are they pixels" if is_relative else "Are they shares"):
        open_dataset(tmp_path)


@every_format
def test_an_image_with_no_objects_is_background(form, tmp_path):
    dataset = open_dataset(export(form, tmp_path, [Item(), Item("b.png", [])]))
    assert described(dataset) == [OBJECTS, []]
    assert dataset[1].truth.boxes.shape == (0, 4)


@every_format
def test_missing_and_damaged_images_stop_or_are_skipped(form, tmp_path, caplog):
    cut = encoded(PICTURE, "JPEG")[:1500]
    export(form, tmp_path, [Item("b.png", image=None), Item(), Item("c.jpg", OBJECTS[:1], cut)])
    with pytest.raises(UserError, match=r"(?s)2 of 3 images.*skip_missing"):
        open_dataset(tmp_path)
    assert described(open_dataset(tmp_path, skip_missing=True)) == [OBJECTS]
    assert "missing or unreadable: 2" in caplog.text


@every_format
def test_splits_that_number_their_classes_differently(form, tmp_path):
    others = [OBJECTS[1], ("bird", (1, 2, 9, 8)), OBJECTS[0]]
    export(form, tmp_path, val=[Item("b.png", others)])
    train, val = open_dataset(tmp_path), open_dataset(tmp_path, "validation")
    assert train.class_names == val.class_names
    assert (described(train), described(val)) == ([OBJECTS], [others])


@every_format
def test_no_validation_split(form, tmp_path, caplog):
    splits = Splits(tiny_ssd(export(form, tmp_path, items(10), test=items(2, "t"))))
    assert (splits.eval_names, len(splits.for_training())) == (("holdout",), 9)
    assert "holding out 1 of the 10" in caplog.text


@every_format
def test_the_same_image_in_two_splits(form, tmp_path, caplog):
    export(form, tmp_path, items(3), val=[*items(2, "v"), items(3)[1]._replace(name="copy.png")])
    Splits(tiny_ssd(tmp_path)).for_training()
    assert "Images in both 'train' and 'val': 1" in caplog.text


@every_format
def test_a_split_with_no_labels_is_not_scored(form, tmp_path):
    export(form, tmp_path, val=[Item("b.png", [])])
    with pytest.raises(UserError, match="'val' has no labels"):
        Splits(tiny_ssd(tmp_path)).for_scoring("val", ("dog",))


@every_format
def test_an_edit_takes_effect_though_the_size_and_date_stay(form, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_WORTHWHILE", 0)
    dates = {path: path.stat().st_mtime_ns for path in contents(export(form, tmp_path))}
    assert described(open_dataset(tmp_path)) == described(open_dataset(tmp_path)) == [OBJECTS]
    edited = [("dog", (6, 10, 31, 50)), OBJECTS[1]]
    export(form, tmp_path, [Item(objects=edited)])
    for path, date in dates.items():
        os.utime(path, ns=(date, date))
    assert described(open_dataset(tmp_path)) == [edited]


def test_an_image_that_was_sound_is_checked_again_once_it_changes(tmp_path):
    open_dataset(export("csv", tmp_path))
    write(tmp_path / "train/a.png", encoded(PICTURE)[:-2000])
    with pytest.raises(UserError, match="cut short"):
        open_dataset(tmp_path)


def test_a_damaged_or_unwritable_cache_costs_only_time(tmp_path, monkeypatch):
    root = export("coco", tmp_path / "data")
    monkeypatch.setattr(cache, "_WORTHWHILE", 0)
    monkeypatch.setenv("JAXDET_CACHE", str(tmp_path / "cache"))
    open_dataset(root)
    stored = contents(tmp_path / "cache")
    assert len(stored) == 2
    for path, content in stored.items():
        path.write_bytes(content[:-9])
    assert described(open_dataset(root)) == [OBJECTS]
    monkeypatch.setenv("JAXDET_CACHE", str(write(tmp_path / "file", "")))
    assert described(open_dataset(root)) == [OBJECTS]


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("L", "JPEG"), ("P", "PNG"), ("RGBA", "PNG"), ("CMYK", "JPEG"), ("RGB", "PNG"), ("P", "GIF")],
)
def test_any_image_mode_under_a_jpg_name(mode, kind, tmp_path):
    image = Image.new("RGB", (80, 60), (204, 102, 51)).convert(mode)
    dataset = open_dataset(export("coco", tmp_path, [Item("a.JPG", image=encoded(image, kind))]))
    np.testing.assert_allclose(dataset[0].image, np.asarray(image.convert("RGB")), atol=2)


@pytest.mark.parametrize("bits", [8, 12, 16])
def test_sixteen_bit_images_keep_their_brightness(bits, tmp_path, caplog):
    data = cv2.imencode(".png", PICTURE[..., ::-1].astype(np.uint16) << bits - 8)[1].tobytes()
    dataset = open_dataset(export("yolo", tmp_path, [Item(image=data)]))
    np.testing.assert_array_equal(dataset[0].image, PICTURE)
    assert "16-bit images" in caplog.text


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(PICTURE, "JPEG", exif=exif)


@pytest.mark.parametrize("form", ["voc", "coco", "csv", "tfrecord"])
@pytest.mark.parametrize("size", [(60, 80), (80, 60)])
@pytest.mark.parametrize("few", [0, 9])
def test_exif_rotation_follows_the_annotated_size(form, size, few, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(soundness, "_FEW", few)
    dataset = open_dataset(export(form, tmp_path, [Item("a.jpg", OBJECTS[:1], turned(), size)]))
    assert (dataset[0].image.shape[:2], described(dataset), caplog.text) == (
        size,
        [OBJECTS[:1]],
        "",
    )


@pytest.mark.parametrize(("rotation", "size"), [(True, (80, 60)), (False, (60, 80))])
def test_exif_rotation_where_no_size_is_annotated(rotation, size, tmp_path, caplog):
    export("yolo", tmp_path, [Item("a.jpg", OBJECTS[:1], turned(), size)])
    dataset = open_dataset(tmp_path, exif_rotation=rotation)
    assert (dataset[0].image.shape[:2], described(dataset)) == (size, [OBJECTS[:1]])
    assert "EXIF" in caplog.text


@pytest.mark.parametrize("form", ["voc", "coco", "csv", "tfrecord"])
def test_an_annotated_size_that_is_wrong_stops(form, tmp_path):
    with pytest.raises(UserError, match=r"is 160x120, but .* is 80x60"):
        open_dataset(export(form, tmp_path, [Item(size=(120, 160))]))


def test_a_large_split_is_decoded_before_training_but_not_to_be_opened(tmp_path, monkeypatch):
    monkeypatch.setattr(soundness, "_FEW", 1)
    export("coco", tmp_path, [Item(), Item("b.png", size=(120, 160))])
    dataset = open_dataset(tmp_path)
    with pytest.raises(UserError, match=r"b\.png: it is 80x60, but is annotated as 160x120"):
        dataset[1]
    with pytest.raises(UserError, match=r"is 160x120, but .* is 80x60"):
        Splits(tiny_ssd(tmp_path)).for_training()


@every_format
@pytest.mark.parametrize("limit", ["max_boxes", "max_classes"])
def test_too_many_boxes_or_classes(form, limit, tmp_path):
    with pytest.raises(UserError, match=rf"data\.{limit}"):
        open_dataset(export(form, tmp_path), **{limit: 1})


@pytest.mark.parametrize("form", ["coco", "yolo", "csv"])
def test_ten_thousand_boxes_of_thirteen_thousand_classes(form, tmp_path):
    rows = [(f"c{i}", (i % 70, i % 50, i % 70 + 9, i % 50 + 7)) for i in range(13_204)]
    dataset = open_dataset(export(form, tmp_path, [Item(objects=rows)]))
    assert described(dataset) == [rows]


def test_too_many_pixels_are_judged_from_the_header(tmp_path):
    data = bytearray(encoded(PICTURE))
    data[16:24] = struct.pack(">II", 40_000, 30_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(UserError, match="40000x30000 it has over 1000 megapixels"):
        open_dataset(export("yolo", tmp_path, [Item(image=bytes(data))]))


@pytest.mark.parametrize(
    ("form", "pattern"), [("coco", "*.json"), ("csv", "*.csv"), ("voc", "*.xml")]
)
def test_a_file_too_large_for_memory_is_judged_from_its_size(form, pattern, tmp_path):
    [path] = export(form, tmp_path).rglob(pattern)
    os.truncate(path, 2 * 2**20)
    with pytest.raises(UserError, match="too large to read: 2 MiB, where the limit is 1"):
        open_dataset(tmp_path, max_file_mb=1)
    os.truncate(path, 2**42)  # Sparse, and more than any machine could go through in this test.
    with pytest.raises(UserError, match="too large to read"):
        open_dataset(tmp_path)
    path.unlink()


def test_a_folder_with_two_formats_says_which_was_taken(tmp_path, caplog):
    export("csv", export("coco", tmp_path), [Item(objects=OBJECTS[:1])])
    assert described(open_dataset(tmp_path)) == [OBJECTS]
    assert "Reading the COCO JSON; for another, say --config.data.format=csv" in caplog.text
    assert described(open_dataset(tmp_path, format="csv")) == [OBJECTS[:1]]
    with pytest.raises(UserError, match=r"no YOLO text under .* It holds: coco, csv"):
        open_dataset(tmp_path, format="yolo")


@pytest.mark.parametrize(
    ("form", "file"),
    [
        ("coco", "annotations/instances_{}.json"),
        ("csv", "{}_labels.csv"),
        ("yolo", "{}.txt"),
        ("tfrecord", "{}/data.record"),
    ],
)
def test_a_file_may_be_named(form, file, tmp_path):
    export(form, tmp_path, items(3), test=items(1, "t"))
    train, test = (tmp_path / file.format(split) for split in ("train", "test"))
    assert (len(open_dataset(train)), len(open_dataset(train, "test"))) == (3, 1)
    assert (len(open_dataset(test)), len(open_dataset(test, "test"))) == (1, 1)


def test_images_may_lie_anywhere(tmp_path):
    root = export("csv", tmp_path / "project/labels of mine")
    (root / "train").rename(tmp_path / "far")
    with pytest.raises(UserError, match=r"data\.image_root"):
        open_dataset(root)
    assert open_dataset(root, image_root=tmp_path / "far")[0].name == "far/a.png"


@pytest.mark.parametrize(
    ("name", "message"),
    [("nothing", "does not exist"), ("", "no annotation"), ("a.png", "the dataset's folder")],
)
def test_a_path_that_is_no_dataset(name, message, tmp_path):
    write(tmp_path / "a.png", PICTURE)
    with pytest.raises(UserError, match=message):
        open_dataset(tmp_path / name)


@pytest.mark.parametrize(
    ("path", "split", "images", "boxes", "classes"),
    [
        ("coco_sample", "train", 13, 74, 20),
        ("coco_sample", "val", 20, 110, 25),
        ("raccoon", "train", 145, 156, 1),
        ("raccoon/data/test_labels.csv", "test", 40, 44, 1),
        ("raccoon/data/test.record", "test", 40, 44, 1),
        ("tfod/records/pets_examples.record", "train", 10, 10, 10),
    ],
)
def test_real_datasets_have_their_published_counts(path, split, images, boxes, classes):
    dataset = open_dataset(real_data(path), split)
    labels = np.concatenate([example.truth.labels for example in dataset])
    assert (len(dataset), len(labels), len(set(labels))) == (images, boxes, classes)


@pytest.mark.parametrize(
    ("path", "images", "boxes"),
    [
        ("yolo_txt", 9, dict(air=28, bird=6)),
        ("raccoon/data/train_labels.csv", 105, dict(raccoon=112)),
    ],
)
def test_real_datasets_that_list_absent_images(path, images, boxes):
    with pytest.raises(UserError, match="skip_missing"):
        open_dataset(real_data(path))
    dataset = open_dataset(real_data(path), skip_missing=True)
    counts = dict(zip(dataset.class_names, np.bincount(dataset.objects["label"]), strict=True))
    assert (len(dataset), counts) == (images, boxes)


@pytest.mark.parametrize("origin", [0, 1])
def test_the_three_forms_of_raccoon_agree(origin):
    xml, *others = (
        {
            example.name.rpartition("/")[2]: example.truth.boxes
            for example in open_dataset(real_data(path), pixel_origin=origin)
        }
        for path in ("raccoon", "raccoon/data/test_labels.csv", "raccoon/data/test.record")
    )
    assert others[0].keys() == others[1].keys()
    for name, boxes in (pair for form in others for pair in form.items()):
        np.testing.assert_allclose(boxes, xml[name], atol=0.01, rtol=0)


def sizes(path, *splits, **options):
    return [len(open_dataset(path, split, **options)) for split in splits]


def test_a_project_whose_name_holds_a_splits_word(tmp_path):
    export("tfrecord", tmp_path, items(3), valid=items(2, "v"), test=items(1, "t"))
    for path in list(tmp_path.rglob("data.record")):
        path.rename(path.with_name("test-train-cars.tfrecord"))
    write(tmp_path / "training/model.ckpt-9.data-00000-of-00001", "weights")
    write(tmp_path / "training/graph.pbtxt", "node { name: 'x' }")
    for path in tmp_path, tmp_path / "train/test-train-cars.tfrecord":
        assert sizes(path, "train", "val", "test") == [3, 2, 1]


def test_two_splits_in_the_training_folder(tmp_path):
    export("csv", tmp_path, items(3), val=items(2, "v"))
    for path in [*tmp_path.glob("*.csv"), *tmp_path.glob("val/*")]:
        path.rename(tmp_path / "train" / path.name)
    assert sizes(tmp_path, "train", "val") == [3, 2]


def test_files_of_one_split_join_unless_they_label_the_same_image(tmp_path, caplog):
    export("coco", tmp_path, items(3), train2=items(2, "more"))
    assert sizes(tmp_path, "train", "annotations/instances_train2") == [5, 2]
    assert "files joined as 'train': 2" in caplog.text
    write(tmp_path / "train_old.json", (tmp_path / "annotations/instances_train.json").read_bytes())
    with pytest.raises(UserError, match=r"taken for one split, but both label train/a0\.png"):
        open_dataset(tmp_path)


def test_the_whole_beside_a_test_file_is_trained_on_without_it(tmp_path):
    text = (path := export("csv", tmp_path, items(5)) / "train_labels.csv").read_text()
    path.rename(tmp_path / "labels.csv")
    write(tmp_path / "test.csv", "\n".join(text.splitlines()[:5]))
    assert sizes(tmp_path, "train", "test") == [3, 2]


def test_copies_in_the_test_split_are_told_before_training(tmp_path, caplog):
    Splits(
        tiny_ssd(export("yolo", tmp_path, items(4), val=items(2, "v"), test=items(1)))
    ).for_training()
    assert "Images in both 'train' and 'test': 1" in caplog.text


@pytest.mark.parametrize(
    ("form", "file"),
    [("voc", ""), ("coco", "annotations/instances_Train.json"), ("yolo", "Train.txt")],
)
def test_splits_with_capitals(form, file, tmp_path):
    WRITERS[form](tmp_path, "Train", items(3))
    WRITERS[form](tmp_path, "Validation", items(2, "v"))
    assert sizes(tmp_path / file, "train", "val") == [3, 2]
    assert Splits(tiny_ssd(tmp_path)).eval_names[0].lower() == "validation"
