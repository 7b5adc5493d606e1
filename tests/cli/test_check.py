import re
import shlex

import cv2
import numpy as np

from jaxdet.data.scenes import draw_scene
from tests.exports import OBJECTS, Item, encoded, export, items
from tests.references import real_data
from tests.samples import TINY_SSD, contents, flags, run, write


def check(path, *more):
    return run("check", "--config=ssd", f"--config.data.path={path}", *flags(TINY_SSD), *more)


def test_it_counts_lists_and_draws(tmp_path):
    rng = np.random.default_rng(0)
    scenes = [cv2.resize(draw_scene(rng).image, (160, 120)) for _ in range(4)]
    odd = [("[b]$x^$", (-9, 1, 9, 9)), *OBJECTS]
    train = [item._replace(objects=odd) for item in items(7)]
    train += [Item(f"s{i}.png", OBJECTS, encoded(scenes[i]), (120, 160)) for i in range(3)]
    val = [
        Item("copy.png", OBJECTS, items(7)[2].image),
        Item("smaller.jpg", OBJECTS, encoded(cv2.resize(scenes[1], (120, 90)), "JPEG"), (90, 120)),
        Item("other.png", [], encoded(scenes[3]), (120, 160)),
    ]
    write(tmp_path / "data/val/forgotten.png", scenes[0])
    before = contents(export("coco", tmp_path / "data", train, val=val))
    status, out, errors = check(tmp_path / "data", f"--output={tmp_path}/audit")
    assert status == 0, errors
    table = re.sub(" +", " ", out)
    for line in (
        " train 10 27 0 0 3 80x60",
        " val 3 4 0 1 2 120x90",
        " [b]$x^$ 7 / 7 0 / 0",
        " dog 10 / 10 2 / 2",
    ):
        assert line in table
    assert "clipped to their image: 7\n" + "".join(f"  train/a{i}.png\n" for i in range(7)) in out
    assert "in both 'train' and 'val': 1\n  train/a2.png = val/copy.png" in out
    assert "look like one of 'train': 1\n  train/s1.png ~ val/smaller.jpg" in out
    assert "no object to score in 'val': 1 ([b]$x^$)" in out
    assert f"no split, left out: 1\n  {tmp_path}/data/val/forgotten.png" in out
    assert " Width 7.2 7.2 20.0 24.0 24.0" in table
    for name in ("classes", "sizes", "anchors", "samples"):
        assert cv2.imread(str(tmp_path / f"audit/{name}.png")).std() > 10
    assert contents(tmp_path / "data") == before


def test_suggested_anchors_do_what_is_said_of_them(tmp_path):
    thin = [("pole", (9 * i, 5 + i, 14 + 9 * i, 45 + i)) for i in range(7)]
    export("csv", tmp_path, [item._replace(objects=thin) for item in items(4)])
    out = check(tmp_path)[1]
    now, better = (
        re.search(rf"{name} +([\d,]+) +([\d.]+)% +([\d.]+)", out)
        for name in ("now", "suggestion 1")
    )
    assert float(now[2]) == 100 > float(better[2])
    suggested = shlex.split(re.search("For suggestion 1: (.*)", out)[1])
    again = re.search(r"now +([\d,]+) +([\d.]+)% +([\d.]+)", check(tmp_path, *suggested)[1])
    assert again.groups() == better.groups()


def test_it_tells_all_before_it_stops(tmp_path):
    lost = [Item(f"lost{i}.png", image=None) for i in range(12)]
    export("csv", tmp_path, items(3) + lost, test=[Item(size=(9, 9))])
    status, out, errors = check(tmp_path)
    assert (status, "12 images are missing" in errors, "its image is 9x9" in errors) == (
        2,
        True,
        True,
    )
    assert all(item.name in out for item in lost)
    assert "samples.png" in out


def test_it_replaces_no_file_of_the_users(blocks, tmp_path):
    mine = write(tmp_path / "check/samples.png", "mine")
    assert "would replace" in check(blocks, f"--workdir={tmp_path}")[2]
    assert "inside the dataset" in check(blocks, f"--output={blocks}/audit")[2]
    assert contents(tmp_path) == {mine: b"mine"}


def test_groups_in_two_splits(tmp_path):
    export("csv", tmp_path, items(2, "a_") + items(2, "b_"), val=[items(3, "b_")[2]])
    assert (
        "groups in both 'train' and 'val': 1\n  b\n"
        in check(tmp_path, r"--config.data.group_by=(\w)_")[1]
    )


def test_bccd():
    status, out, _ = check(real_data("bccd"))
    assert (status, "BloodImage_00338" in out, "BloodImage_00343" in out) == (0, True, True)
    assert "in both" not in out  # `trainval` is meant to repeat the others.
