import numpy as np
import pytest
from hypothesis import given, settings

from jaxdet import UserError, open_dataset
from tests.exports import PICTURE, assert_sound_or_refused, damaged, described
from tests.samples import write

ROW, FOUND = "1 0.25 0.5 0.25 0.5\n", [("dog", (10, 15, 30, 45))]
NAMES = {"classes.txt": "cat\ndog\n"}


def laid_out(root, files):
    for name, content in files.items():
        write(root / name, content)
    return root


LAYOUTS = {
    "beside": {"a.png": PICTURE, "a.txt": ROW} | NAMES,
    "labels/": {"images/a.png": PICTURE, "labels/a.txt": ROW} | NAMES,
    "images-1": {"images/images-1.jpg": PICTURE, "labels/images-1.txt": ROW} | NAMES,
    "split inside": {"images/train/a.png": PICTURE, "labels/train/a.txt": ROW} | NAMES,
    "split outside": {"train/images/a.png": PICTURE, "train/labels/a.txt": ROW} | NAMES,
    "JPEGImages": {"JPEGImages/a.png": PICTURE, "labels/a.txt": ROW, "voc.names": "cat\ndog"},
    "a list": {
        "obj/a.png": PICTURE,
        "obj/a.txt": ROW,
        "obj/b.png": PICTURE,
        "train.txt": "data/obj/a.png",
    }
    | NAMES,
    "darknet": {
        "obj/a.png": PICTURE,
        "obj/a.txt": ROW,
        "cfg/obj.data": "classes= 2\n#train = x\ntrain  = /home/me/darknet/mine.list\n"
        "names=data/o.names",
        "mine.list": "C:\\darknet\\data\\obj\\a.png",
        "data/o.names": "cat\ndog",
    },
    "yaml list": {
        "train/images/a.png": PICTURE,
        "train/labels/a.txt": ROW,
        "data.yaml": "train: ../train/images\ntest:\nnc: 2\nnames: ['cat', 'dog']",
        "runs/args.yaml": "val: true\nclasses: null",
    },
    "yaml map": {
        "images/x/a.png": PICTURE,
        "labels/x/a.txt": ROW,
        "pets.yml": "path: ../datasets/pets\ntrain: [images/x]\nnames:\n  1: dog\n  0: cat\n"
        "download: |\n  1/0",
    },
    "a path that exists": {
        "v2/images/train/a.png": PICTURE,
        "v2/labels/train/a.txt": ROW,
        "images/train/old.png": PICTURE,
        "v2.yaml": "path: v2\ntrain: images/train\nnames: [cat, dog]",
    },
    "names first and long": {
        "images/a.png": PICTURE,
        "labels/a.txt": ROW,
        "data.yaml": "names: [cat, dog]\n" + "# More.\n" * 3000 + "Train: images",
    },
    "only names": {
        "train/a.png": PICTURE,
        "train/a.txt": ROW,
        "runs/detect/train/plot.png": PICTURE,
        "data.yaml": "nc: 2\nnames: [cat, dog]",
    },
    "keypoints": {
        "images/a.png": PICTURE,
        "labels/a.txt": ROW.strip() + " 0.3 0.4 2 0.1 0.1 2",
        "data.yaml": "train: images\nkpt_shape: [2, 3]\nnames: [cat, dog]",
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("parent", ["set", "images/set", "images"])
def test_layouts(layout, parent, tmp_path, caplog):
    dataset = open_dataset(laid_out(tmp_path / parent, LAYOUTS[layout]))
    assert (dataset.class_names, described(dataset), caplog.text) == (("cat", "dog"), [FOUND], "")


ROWS = {
    "exponents": "1.0e+00 2.5e-01 5.0e-01 2.5e-01 5.0e-01",
    "tabs": ROW.replace(" ", "\t"),
    "commas": ROW.replace(" ", ","),
    "commas and spaces": ROW.replace(" ", ", "),
    "polygon": "1 0.125 0.25 0.375 0.25 0.125 0.75",
}


@pytest.mark.parametrize("form", ROWS)
def test_other_spellings_read_the_same(form, tmp_path):
    dataset = open_dataset(laid_out(tmp_path, LAYOUTS["beside"] | {"a.txt": ROWS[form]}))
    assert described(dataset) == [FOUND]


def test_a_polygon_is_a_mask(tmp_path):
    dataset = open_dataset(
        laid_out(tmp_path, LAYOUTS["beside"] | {"a.txt": ROW + "0" + ROWS["polygon"][1:]})
    )
    empty, mask = dataset[0].truth.masks > 127
    assert (mask == (np.add.outer(np.arange(56), np.arange(56)) < 55.5)).mean() > 0.98
    assert not empty.any()


STOP = {
    "decimal commas": ROW.replace(".", ","),
    "sixth column": ROW.strip() + " 0.93",
    "the class is 2, but there are only 2 names": "2" + ROW[1:],
    "whole class number": "1.5" + ROW[1:],
    "has 4 numbers": "1 0.2 0.2 0.2",
    "Give five numbers": "dog" + ROW[1:],
}


@pytest.mark.parametrize("message", STOP)
def test_faults_name_the_file_and_the_line(message, tmp_path):
    with pytest.raises(UserError, match=rf"(?s)a\.txt, line 3.*{message}"):
        open_dataset(laid_out(tmp_path, LAYOUTS["beside"] | {"a.txt": f"{ROW}\n{STOP[message]}"}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: images\nnc: 3\nnames: [a, b]", "`nc` is 3, but there are 2"),
        ("train: nowhere\nnames: [a, b]", "`train` is nowhere"),
        ("train: ..\nnames: [a, b]", "holds the whole project"),
        ("train: images\nnames: {1: a, 2: b}", "count from 0"),
        ("train: images\nnames: [a, b", "not sound YAML.*line 2"),
        ("train: images\nnames: " + "[" * 101 + "]" * 101, "more than 100 deep"),
    ],
    ids=range(6),
)
def test_faults_in_data_yaml(text, message, tmp_path):
    with pytest.raises(UserError, match=rf"data\.yaml.*{message}"):
        open_dataset(laid_out(tmp_path, LAYOUTS["labels/"] | {"data.yaml": text}))


def test_an_absent_split_is_not_guessed_to_be_the_training_one(tmp_path, caplog):
    text = "train: images\nval: /mnt/holdout/images\ntest: ../test/images\nnames: [cat, dog]"
    with pytest.raises(UserError, match=r"Choose from: train\."):
        open_dataset(laid_out(tmp_path, LAYOUTS["labels/"] | {"data.yaml": text}), "val")
    assert "their images are not there: 2" in caplog.text


def test_a_part_of_an_export_finds_its_names(tmp_path):
    assert described(open_dataset(laid_out(tmp_path, LAYOUTS["yaml list"]) / "train")) == [FOUND]


def test_names_stay_text_and_tags_run_nothing(tmp_path):
    text = f"train: images\nnames: [no, 010]\nx: !!python/object/apply:os.mkdir ['{tmp_path}/ran']"
    dataset = open_dataset(laid_out(tmp_path, LAYOUTS["labels/"] | {"data.yaml": text}))
    assert (dataset.class_names, (tmp_path / "ran").exists()) == (("no", "010"), False)


def test_files_without_a_partner_are_counted(tmp_path, caplog):
    more = {"images/b.png": PICTURE, "labels/c.txt": ROW, "labels/README.txt": "Hello"}
    assert described(open_dataset(laid_out(tmp_path, LAYOUTS["labels/"] | more))) == [FOUND, []]
    assert "taken as background: 1 (images/b.png)" in caplog.text
    assert "label files with no image in any split, left out: 1 (labels/c.txt)" in caplog.text


def test_without_names_classes_are_numbers(tmp_path, caplog):
    laid_out(tmp_path / "set", {"a.png": PICTURE, "a.txt": ROW})
    assert open_dataset(tmp_path / "set").class_names == ("0", "1")
    assert "known only by number" in caplog.text
    names = write(tmp_path / "mine.txt", "x\ny\nz")
    assert open_dataset(tmp_path / "set", label_map=names).class_names == ("x", "y", "z")


@settings(max_examples=150)
@given(damaged(ROW + ROWS["polygon"]))
def test_damaged_labels_give_only_clear_errors(tmp_path_factory, data):
    root = tmp_path_factory.getbasetemp() / "damaged labels"
    assert_sound_or_refused(laid_out(root, LAYOUTS["beside"] | {"a.txt": data}))


@pytest.mark.parametrize(
    ("layout", "name"),
    [("yaml map", "pets.yml"), ("darknet", "cfg/obj.data"), ("a list", "train.txt")],
)
def test_damaged_projects_give_only_clear_errors(layout, name, tmp_path):
    laid_out(tmp_path, LAYOUTS[layout])

    @settings(max_examples=150)
    @given(damaged(LAYOUTS[layout][name]))
    def check(data):
        assert_sound_or_refused(write(tmp_path / name, data))

    check()


def test_a_row_at_the_origin_can_be_a_label_without_a_box(tmp_path):
    root = laid_out(tmp_path, {"a.png": PICTURE, "a.txt": "1 0 0 0 0\n"} | NAMES)
    truth = open_dataset(root, boxless_labels=True)[0].truth
    assert (truth.labels.tolist(), truth.ignore.tolist()) == ([1], [True])
    assert truth.boxes.tolist() == [[0, 0, *PICTURE.shape[1::-1]]]
