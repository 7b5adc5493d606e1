import pytest
from hypothesis import given, settings

from jaxdet import UserError, open_dataset
from tests.exports import OBJECTS, PICTURE, assert_sound_or_refused, damaged, described
from tests.samples import write

HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
BODY = "a.png,80,60,dog,5,10,30,50\na.png,80,60,cat,40,2,70,20\n"
CLEAN = HEADER + BODY


def opened(root, text, **options):
    write(root / "images/a.png", PICTURE)
    write(root / "labels.csv", text)
    return open_dataset(root, **options)


SAME = {
    "no header": BODY,
    "keras-retinanet": "images/a.png,5,10,30,50,dog\nimages/a.png,40,2,70,20,cat",
    "class first": "a.png,dog,5,10,30,50\na.png,cat,40,2,70,20",
    "any order and case": "YMax,X_Min,Label,Image Name,y min,xmax\n"
    "50,5,dog,a.png,10,30\n20,40,cat,a.png,2,70",
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(";5;", ";5,0;"),
    "tabs": CLEAN.replace(",", "\t"),
    "a title row": "My labels, of March\n\n" + CLEAN,
    "a padded title row and empty rows": "Labels,,,,,,,\n,,,,,,,\n" + CLEAN + ",,,,,,,\n",
    "a title and no header": "My labels\n" + BODY,
    "Excel's first line": "sep=;\n" + CLEAN.replace(",", ";"),
    "floats": CLEAN.replace("80,60", "80.0,60.0").replace(",5,", ",5.00,"),
    "quotes and spaces": CLEAN.replace("dog", '"dog"').replace(",", ", "),
    "pandas' index": "," + HEADER + "0," + BODY.replace("\na", "\n1,a"),
    "two files end to end": HEADER + BODY.replace("\na", "\n" + HEADER + "a"),
    "SKU-110K": "a.png,5,10,30,50,dog,80,60\na.png,40,2,70,20,cat,80,60",
    "two spellings of a path": CLEAN.replace("a.png", "./images/a.png", 1).replace(
        "\na", "\nimages/a"
    ),
    "a class and no box": CLEAN + "a.png,80,60,No finding,,,,",
    "two sizes": "name,width,height,class,x,y,box_w,box_h\n"
    "a,80,60,dog,5,10,25,40\na,80,60,cat,40,2,30,18",
    "sizes": "image_id,x,y,width,height,class\na,5,10,25,40,dog\na,40,2,30,18,cat",
    "makesense.ai": "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,"
    "image_width,image_height\ndog,5,10,25,40,a.png,80,60\ncat,40,2,30,18,a.png,80,60",
}


@pytest.mark.parametrize("form", SAME)
def test_other_spellings_read_the_same(form, tmp_path):
    assert described(opened(tmp_path, SAME[form])) == [OBJECTS]


@pytest.mark.parametrize(
    "text", ["b.png,,,,,\na.png,5,10,30,50,dog", HEADER + "b.png,,,,,\n" + BODY.split()[0]]
)
def test_a_row_of_only_a_name_is_a_background_image(text, tmp_path):
    write(tmp_path / "images/b.png", PICTURE)
    assert described(opened(tmp_path, text)) == [[], OBJECTS[:1]]


def test_classes_that_are_numbers(tmp_path):
    assert described(opened(tmp_path, "a.png,5,10,30,50,0")) == [[("0", (5, 10, 30, 50))]]
    assert described(opened(tmp_path, "a.png,35,5,10,30,50")) == [[("35", (5, 10, 30, 50))]]


def test_ignore_flags_and_the_pixel_origin(tmp_path):
    text = "file,xmin,ymin,xmax,ymax,difficult\na.png,1,0,9,9,TRUE\na.png,2,2,9,9,0"
    truth = opened(tmp_path, text, pixel_origin=1)[0].truth
    assert (truth.boxes[:, :2].tolist(), truth.ignore.tolist()) == ([[0, 0], [1, 1]], [True, False])


STOP = {
    "line 2, column 5: x1 is 'five'": CLEAN.replace(",5,", ",five,"),
    "line 3, column 4: class is ''": CLEAN.replace("cat", ""),
    "line 2: it has more cells": CLEAN.replace(",5,", ",5,5,"),
    "a thousand, or a fraction": CLEAN.replace(",", ";").replace(";30;", ";1,030;"),
    "gives a.png two sizes": CLEAN.replace("80,60,cat", "81,60,cat"),
    "columns are not known": "datei,klasse,oben,links,unten,rechts\na.png,dog,5,10,30,50",
    "no class column, and 'species' is not known": CLEAN.replace("class", "species"),
    "column of scores": HEADER.strip() + ",score\n" + BODY.replace("\n", ",0.9\n"),
    "its columns are not": "file,width,height,class,x,y,my_w,my_h\n" + BODY,
    "more than one way": "a.png,1,5,10,30,50",
}


@pytest.mark.parametrize("message", STOP)
def test_faults_name_the_file_and_the_place(message, tmp_path):
    with pytest.raises(UserError, match=rf"labels\.csv.*{message}"):
        opened(tmp_path, STOP[message])


def test_a_split_column(tmp_path):
    write(tmp_path / "images/b.png", PICTURE)
    text = "Split," + HEADER + "TRAIN," + BODY.replace("\na", "\nValidation,b")
    assert described(opened(tmp_path, text)) == [OBJECTS[:1]]
    assert described(open_dataset(tmp_path / "labels.csv", "val")) == [OBJECTS[1:]]


def test_the_whole_stands_apart_from_its_splits(tmp_path):
    write(tmp_path / "train_predictions.csv", STOP["column of scores"])
    write(tmp_path / "classes.csv", "dog,0\ncat,1")
    write(tmp_path / "train_labels.csv", HEADER + BODY.split()[0])
    assert described(opened(tmp_path, CLEAN)) == [OBJECTS[:1]]
    assert described(open_dataset(tmp_path, "labels")) == [OBJECTS]


@settings(max_examples=300)
@given(damaged(CLEAN) | damaged(BODY))
def test_damaged_bytes_give_only_clear_errors(pictured, data):
    assert_sound_or_refused(write(pictured / "labels.csv", data))


def test_a_stated_size_past_any_integer_is_refused(pictured):
    text = "filename,width,height,class,xmin,ymin,xmax,ymax\na.png,1e20,9,cat,1,1,5,5\n"
    with pytest.raises(UserError, match="says that its image is"):
        open_dataset(write(pictured / "labels.csv", text))
