import numpy as np
import pytest

from jaxdet import UserError, load_config, open_dataset
from jaxdet.data.splits import Splits
from tests.exports import OBJECTS, Item, described, export, items
from tests.samples import in_memory, tiny_ssd

DOG, CAT = (box for _, box in OBJECTS)


@pytest.fixture
def pets(tmp_path):
    return export("coco", tmp_path / "pets", val=[Item("v.png")])


@pytest.fixture
def farm(tmp_path):
    objects = [("cow", CAT), ("Hund", DOG)]
    return export(
        "yolo", tmp_path / "farm", [Item(objects=objects)], valid=[Item("w.png", objects[:1])]
    )


def test_datasets_join_by_class_name_and_by_split(pets, farm):
    joined = open_dataset(pets, join=[dict(path=farm, rename={"Hund": "dog"})])
    assert joined.class_names == ("dog", "cat", "cow")
    assert described(joined) == [OBJECTS, [("cow", CAT), ("dog", DOG)]]
    assert [example.name for example in joined] == ["1/train/a.png", "2/train/a.png"]
    assert described(open_dataset(pets, "val", join=farm)) == [OBJECTS, [("cow", CAT)]]


def test_the_fields_as_typed(pets, farm):
    typed = {"data.path": str(pets), "data.join": f"{farm},{pets}", "data.classes": "cow,pet"}
    config = load_config("ssd", typed | {"data.rename": "Hund=pet, dog=pet"})
    assert described(Splits(config).split("train")) == [
        [("pet", DOG)],
        [("cow", CAT), ("pet", DOG)],
        [("pet", DOG)],
    ]


@pytest.mark.parametrize(
    ("options", "classes", "objects"),
    [
        (dict(rename={"dog": "cat", "cat": "dog"}), ("cat", "dog"), [("cat", DOG), ("dog", CAT)]),
        (dict(rename=[("dog", "cat")]), ("cat",), [("cat", DOG), ("cat", CAT)]),
        (dict(classes="cat"), ("cat",), OBJECTS[1:]),
        (dict(classes=["cat", "dog"]), ("cat", "dog"), OBJECTS),
        (dict(class_agnostic=True), ("object",), [("object", DOG), ("object", CAT)]),
        (
            dict(class_agnostic=True, rename="cat=object", classes="dog"),
            ("object",),
            [("object", DOG)],
        ),
    ],
)
def test_classes_are_renamed_and_selected(options, classes, objects, pets):
    dataset = open_dataset(pets, **options)
    assert (dataset.class_names, described(dataset)) == (classes, [objects])


def test_a_class_becomes_ignore_regions(pets):
    dataset = open_dataset(pets, ignore_classes="dog")
    for truth in dataset[0].truth, dataset.for_scoring(("emu", "cat"))[0].truth:
        assert (truth.labels[0], truth.ignore.tolist()) == (-1, [True, False])
    assert dataset.class_names == ("cat",)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(classes="dogs"), "data.classes: there is no class 'dogs'. Did you mean 'dog'"),
        (dict(rename="cow=dog"), "data.rename: there is no class 'cow'"),
        (dict(rename="cow"), "pairs of class names"),
        (dict(ignore_classes="x"), "data.ignore_classes"),
        (dict(join=[dict(path="x", fromat="csv")]), "Did you mean 'format'"),
        (dict(divide=(0.5, 0.4)), "sum to 1"),
        (dict(divide=(0.5, 0.5), group_by="("), "not a regular expression"),
        (dict(divide=(0.5, 0.5), group_by=r"\d"), "does not match the image"),
        (dict(divide=(0.5, 0.5), group_by="png"), "too few groups"),
    ],
)
def test_wrong_options(options, message, pets):
    with pytest.raises(UserError, match=message):
        open_dataset(pets, **options)


def drawn(root, **options):
    splits = (
        open_dataset(root, split, divide=(0.6, 0.2, 0.2), **options)
        for split in ("train", "val", "test")
    )
    return [{record.name.rpartition("/")[2] for record in split.records} for split in splits]


def test_splits_are_drawn_anew_by_the_seed(tmp_path):
    export("csv", tmp_path / "one", items(17), val=items(3, "v"))
    export("csv", tmp_path / "two", items(17)[::-1], val=items(3, "v"))
    first = drawn(tmp_path / "one")
    assert ([*map(len, first)], len(set.union(*first))) == ([12, 4, 4], 20)
    assert drawn(tmp_path / "two") == first != drawn(tmp_path / "one", seed=1)
    assert Splits(tiny_ssd(tmp_path / "one", data__divide="0.6,0.2,0.2")).eval_names == ("val",)


@pytest.mark.parametrize("seed", range(5))
def test_frames_of_one_video_stay_together(seed, tmp_path):
    lengths = np.random.default_rng(seed).integers(1, 6, 12)
    frames = [item for video, count in enumerate(lengths) for item in items(count, f"v{video}_")]
    export("coco", tmp_path, frames[::2], val=frames[1::2])
    splits = drawn(tmp_path, seed=seed, group_by=r"(v\d+)_")
    videos = [{name.partition("_")[0] for name in split} for split in splits]
    assert (sum(map(len, videos)), sum(map(len, splits))) == (12, lengths.sum())
    np.testing.assert_allclose(
        [*map(len, splits)], np.multiply([0.6, 0.2, 0.2], lengths.sum()), atol=5
    )


def test_copies_stay_together(tmp_path):
    export(
        "csv", tmp_path, [*items(10), *(item._replace(name=f"x{item.name}") for item in items(10))]
    )
    assert all(
        {f"x{name}" for name in split if name[0] == "a"} < split for split in drawn(tmp_path)
    )


def test_darknets_spellings_match_and_what_does_not_is_reported(caplog):
    truth = [(label, (0, 0, 9, 9)) for label in range(4)]
    data = in_memory([np.zeros((9, 9, 3), np.uint8)], [truth], ("tv", "couch", "sofa", "cow"))
    assert data.for_scoring(("sofa", "dog", "tvmonitor"))[0].truth.labels.tolist() == [2, 0]
    assert "the model lacks, left unscored: couch, cow" in caplog.text
    assert "the dataset lacks, left unscored: dog" in caplog.text
