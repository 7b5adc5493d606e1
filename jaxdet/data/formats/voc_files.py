"""Which image goes with an XML file, and which of each with a line of a split's list."""

import collections
from collections.abc import Iterable
from pathlib import Path, PurePath, PureWindowsPath
from typing import NamedTuple

from jaxdet.data.files import IMAGE_SUFFIXES
from jaxdet.data.layout import split_word, telling_words
from jaxdet.errors import UserError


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
        return cls(telling_words(str(path.parent)), stem)

    def split(self) -> str | None:
        """The split that its folders name, as in `train/`, `val2017/` or `test_images/`."""
        return split_word(self.folders)


class Files:
    """Those of one kind, as paths relative to the dataset's root."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.keys = {path: Key.of(path) for path in paths}
        self._by_key: dict[Key, list[Path]] = collections.defaultdict(list)
        self._by_stem: dict[str, list[Path]] = collections.defaultdict(list)
        for path, key in self.keys.items():
            self._by_key[key].append(path)
            self._by_stem[key.stem].append(path)

    def partner(self, path: Path, others: "Files") -> Path | None:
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
