"""What the names of a dataset's files and folders say: which split, and which kind of file."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePath

from jaxdet.data.files import names_in

TRAINING = ("train", "training", "trainval")
VALIDATION = ("val", "valid", "validation")
STANDARD = ("train", "training", *VALIDATION, "eval", "test", "testing", "trainval")

# Words in a folder's name that say what kind of file it holds, and not which ones.
_ROLE = re.compile(r"(jpeg|png)?(images?|imgs?)|photos|pictures|annotations?|anns?|labels?|xmls?")
_SPLIT = re.compile(r"(train(ing|val)?|val(id|idation)?|test(ing)?|eval(uation)?|dev)\d*")


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())


def telling_words(text: str) -> tuple[str, ...]:
    """Those that do not just name a kind of file: `cam1` of `images/cam1`."""
    return tuple(word for word in _words(text) if not _ROLE.fullmatch(word))


def split_word(words: Iterable[str]) -> str | None:
    """The first that names a split, without its digits: `val` of `val2017`."""
    return next((found[1] for found in map(_SPLIT.fullmatch, words) if found), None)


def is_conventional(name: str) -> bool:
    """Whether a folder has a name such as `images`, `train2017` or `val_data`."""
    words = _words(name)
    if _said(name):
        words = [word for word in words if word not in ("data", "dataset", "set", "split")]
    return all(_ROLE.fullmatch(word) or _SPLIT.fullmatch(word) for word in words)


def _said(name: str) -> str | None:
    """The split that one name says, such as `val` for `myEval_labels`."""
    spaced = re.sub(r"(?i)train[\W_]val(?![a-z])", "trainval", name)
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", spaced)
    word = split_word(_words(spaced))
    return word and {"eval": "val", "evaluation": "val", "testing": "test"}.get(word, word)


def split_of(path: PurePath, root: PurePath) -> str | None:
    """The split that a file's name says or, failing that, the nearest of its folders."""
    parts = path.relative_to(root).parts if path.is_relative_to(root) else path.parts[-2:]
    # The root counts only if it says nothing else: `test_drive/` is no split.
    names = [*reversed(parts), root.name] if is_conventional(root.name) else parts[::-1]
    said = list(map(_said, names))
    if len(said) > 1 and path.suffix and said[0] and said[1] and is_conventional(names[1]):
        # `valid/train-cars.tfrecord` is named after its project. Not so `train/val.json`, if
        # there is a `train/train.json` as well.
        peers = (name for name in names_in(path.parent) if name.endswith(path.suffix))
        if len({usual_name(split) for split in map(_said, peers) if split}) < 2:
            return said[1]
    return next(filter(None, said), None)


def training_first(paths: Iterable[Path], root: Path) -> list[Path]:
    """The training file's order of classes is the dataset's."""
    return sorted(paths, key=lambda path: split_of(path, root) not in TRAINING)


def rank(split: str) -> int:
    """The order in which to show splits, and to prefer them."""
    return STANDARD.index(split) if split in STANDARD else len(STANDARD)


def usual_name(split: str) -> str:
    """One word for the several that mean the same split."""
    split = split.lower() if split.lower() in STANDARD else split
    return "val" if split in VALIDATION else "train" if split == "training" else split
