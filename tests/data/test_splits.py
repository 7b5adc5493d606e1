import pytest

from jaxdet import UserError
from jaxdet.data.splits import Splits
from tests.exports import export, items
from tests.samples import tiny_ssd, write, write_voc

CLASSES = ("blue", "red")


def names(dataset):
    return {record.name for record in dataset.records}


def test_without_a_validation_split_a_seeded_share_is_held_out(tmp_path, caplog):
    write_voc(tmp_path, [("train", 20), ("test", 2)])
    first, again, other = (Splits(tiny_ssd(tmp_path, seed=seed)) for seed in (0, 0, 1))
    assert first.eval_names == ("holdout",)  # Never the test split.
    trained, held = names(first.for_training()), names(first.for_scoring("holdout", CLASSES))
    assert (len(trained), len(held), trained & held) == (18, 2, set())
    assert "holding out 2 of the 20" in caplog.text
    assert (
        names(again.for_scoring("holdout", CLASSES))
        == held
        != names(other.for_scoring("holdout", CLASSES))
    )


def test_a_validation_split_that_is_trained_on_is_not_scored_unasked(tmp_path, caplog):
    write(write_voc(tmp_path) / "ImageSets/Main/trainval.txt", "train0\ntrain1\nval0\nval1\nval2")
    assert Splits(tiny_ssd(tmp_path, data__train_split="trainval")).eval_names == ("holdout",)
    asked = Splits(tiny_ssd(tmp_path, data__train_split="trainval", data__eval_splits="val"))
    assert len(asked.for_training()) == 5
    assert "Images in both 'trainval' and 'val': 3" in caplog.text


def test_a_split_with_no_labels_is_not_scored(tmp_path):
    for xml in write_voc(tmp_path).glob("Annotations/val*"):
        xml.unlink()
    with pytest.raises(UserError, match="'val' has no labels"):
        Splits(tiny_ssd(tmp_path)).for_scoring("val", CLASSES)


def test_classes_match_by_name(blocks, caplog):
    splits = Splits(tiny_ssd(blocks))
    truth = splits.for_scoring("val", ("green", "yellow", "red"))[0].truth
    assert truth.labels.tolist() == [2]
    assert truth.boxes[0, 2] <= 40  # The red block is the left one.
    assert "left unscored: blue" in caplog.text
    with pytest.raises(UserError, match="nothing to score"):
        splits.for_scoring("val", ("green",))


def test_a_copy_of_a_training_image_is_counted(tmp_path, caplog):
    images = write_voc(tmp_path) / "JPEGImages"
    write(images / "val1.png", (images / "train4.png").read_bytes())
    Splits(tiny_ssd(tmp_path)).for_training()
    assert "Images in both 'train' and 'val': 1 (JPEGImages/val1.png)" in caplog.text


def test_a_copy_of_a_held_out_image_is_not_trained_on(tmp_path, caplog):
    twice = [*items(10), *(item._replace(name=f"copy {item.name}") for item in items(10))]
    splits = Splits(tiny_ssd(export("csv", tmp_path, twice)))
    trained, held = (
        {r.seen.digest for r in d.records} for d in (splits.for_training(), splits.split("holdout"))
    )
    assert (len(trained | held), trained & held) == (10, set())
    assert "Copies of held-out images" in caplog.text


def test_the_holdout_keeps_groups_whole(tmp_path):
    frames = [item for video in "abcdefgh" for item in items(4, f"{video}_")]
    splits = Splits(
        tiny_ssd(export("coco", tmp_path, frames), data__group_by=r"(.*)_", data__holdout=0.25)
    )
    trained, held = (
        {name[:7] for name in names(d)} for d in (splits.for_training(), splits.split("holdout"))
    )
    assert (len(trained), len(held), trained & held) == (6, 2, set())
