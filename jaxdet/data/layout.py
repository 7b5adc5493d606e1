"""How the files of a dataset belong together: images with annotations, and both with splits."""

import collections
import re
from collections.abc import Iterable
from pathlib import Path, PurePath, PureWindowsPath
from typing import NamedTuple

from jaxdet.data.files import IMAGE_SUFFIXES, names_in
from jaxdet.errors import UserError

TRAINING = ("train", "training", "trainval")
VALIDATION = ("val", "valid", "validation")
STANDARD = ("train", "training", *VALIDATION, "eval", "test", "testing", "trainval")

# Words in a folder's name that say what kind of file it holds, and not which ones.
_ROLE = re.compile(r"(jpeg|png)?(images?|imgs?)|photos|pictures|annotations?|anns?|labels?|xmls?")
_SPLIT = re.compile(r"(train(ing|val)?|val(id|idation)?|test(ing)?|eval(uation)?|dev)\d*")


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())


def is_conventional(name: str) -> bool:
    """Whether a folder has a name such as `images`, `train2017` or `val_data`."""
    words = _words(name)
    if _said(name):
        words = [word for word in words if word not in ("data", "dataset", "set", "split")]
    return all(_ROLE.fullmatch(word) or _SPLIT.fullmatch(word) for word in words)


def _said(name: str) -> str | None:
    spaced = re.sub(r"(?i)train[\W_]val(?![a-z])", "trainval", name)
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", spaced)
    word = next((found[1] for found in map(_SPLIT.fullmatch, _words(spaced)) if found), None)
    return word and {"eval": "val", "evaluation": "val", "testing": "test"}.get(word, word)


def split_of(path: PurePath, root: PurePath) -> str | None:
    """The split that a file's name says or, failing that, the nearest of its folders."""
    parts = path.relative_to(root).parts if path.is_relative_to(root) else path.parts[-2:]
    # The root counts only if it says nothing else: `test_drive/` is no split.
    names = [*reversed(parts), *[root.name] * is_conventional(root.name)]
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


class Key(NamedTuple):
    """What `images/cam1/0.jpg` and `labels/cam1/0.xml` have in common."""

    folders: tuple[str, ...]
    stem: str

    @classmethod
    def of(cls, path: PurePath) -> "Key":
        stem = path.name
        for suffixes in ({".xml"}, IMAGE_SUFFIXES):  # Some tools annotate `a.jpg` in `a.jpg.xml`.
            if PurePath(stem).suffix.lower() in suffixes:
                stem = PurePath(stem).stem
        return cls(tuple(w for w in _words(str(path.parent)) if not _ROLE.fullmatch(w)), stem)

    def split(self) -> str | None:
        """The split that its folders name, as in `train/`, `val2017/` or `test_images/`."""
        return next((found[1] for found in map(_SPLIT.fullmatch, self.folders) if found), None)


class Index:
    """Files of one kind, as paths relative to the dataset's root."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.keys = {path: Key.of(path) for path in paths}
        self._by_key: dict[Key, list[Path]] = collections.defaultdict(list)
        self._by_stem: dict[str, list[Path]] = collections.defaultdict(list)
        for path, key in self.keys.items():
            self._by_key[key].append(path)
            self._by_stem[key.stem].append(path)

    def partner(self, path: Path, others: "Index") -> Path | None:
        """The file that goes with one of `others`: by key or, if no rival has its stem, by stem."""
        key = others.keys[path]
        alone = len(others._by_stem[key.stem]) == 1
        return _only(self._by_key.get(key) or (self._by_stem[key.stem] if alone else []), str(path))

    def listed(self, line: str, home: Path) -> Path | None:
        """The file under `home` that a list means by a stem, a file name, or a path."""
        written = PureWindowsPath(line)
        key, base = Key.of(written), Key.of(home / "_").folders
        if exact := self._by_key.get(Key(base + key.folders, key.stem)):
            return _only(exact, line)
        near = [path for path in self._by_stem[key.stem] if path.is_relative_to(home)]
        agreeing = [p for p in near if _same_tail(self.keys[p].folders[len(base) :], key.folders)]
        return _only(agreeing or (near if written.anchor else []), line)  # Another machine's path.


def _same_tail(a: tuple[str, ...], b: tuple[str, ...]) -> bool:
    return all(x == y for x, y in zip(reversed(a), reversed(b), strict=False))


def _only(paths: list[Path], asked: str) -> Path | None:
    if len(paths) > 1:
        raise UserError(
            f"For {asked}, either could be meant: {paths[0]} or {paths[1]}.\n"
            "Give them different names, or name the folder in the list."
        )
    return paths[0] if paths else None
