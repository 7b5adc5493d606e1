"""A source: all the splits of a dataset, as a format's reader gives them."""

import collections
import contextlib
import dataclasses
import functools
import gc
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

from jaxdet.data.dataset import Dataset, Oddities
from jaxdet.data.layout import TRAINING, VALIDATION, split_of
from jaxdet.errors import UserError, suggest

Reader = Callable[[], Dataset]


@dataclasses.dataclass(frozen=True)
class Source:
    """Each split is read only when it is needed."""

    class_names: tuple[str, ...]
    splits: Mapping[str, Reader]
    parts: Mapping[str, Reader] = dataclasses.field(default_factory=dict)  # Such as `VOC2007/test`.
    oddities: Oddities = dataclasses.field(default_factory=Oddities)
    named: str = ""  # The split that `data.path` names, where that is one split's file or folder.
    about: str = ""  # Its format, in words.

    def find(self, split: str) -> str | None:
        """A split by its name, or by another word for the same thing."""
        others: Sequence[str] = VALIDATION if split in (*VALIDATION, "eval") else ()
        others = (*TRAINING, self.named) if split == "train" else others
        return next((n for n in (split, *others) if n in self.splits or n in self.parts), None)

    def require(self, split: str) -> str:
        if (name := self.find(split)) is None:
            choices = suggest("", [*self.splits, *self.parts])
            raise UserError(f"The dataset has no split '{split}'. {choices}")
        return name

    def read(self, split: str) -> Dataset:
        with collector_paused():
            return {**self.parts, **self.splits}[self.require(split)]()

    def map(self, change: Callable[[str, Dataset], Dataset], class_names: Iterable[str]) -> Self:
        """The same splits, each changed when it is first read."""

        def changed(readers: Mapping[str, Reader]) -> dict[str, Reader]:
            return {
                name: functools.cache(lambda name=name: change(name, readers[name]()))
                for name in readers
            }

        return dataclasses.replace(
            self,
            class_names=tuple(class_names),
            splits=changed(self.splits),
            parts=changed(self.parts),
        )


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Python's collector would walk a reader's million objects again and again, and free none."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def by_file(readers: Mapping[Path, Reader], class_names: Sequence[str], root: Path) -> Source:
    """For formats with a file per split, whose name or folder says which.

    Files that say nothing are `train` if no other is. Beside a training file they are more likely
    the whole from which the splits were drawn, so they stand apart, under their own names.
    """
    said = {path: split_of(path, root) for path in readers}
    has_training = any(split in TRAINING for split in said.values())
    groups = collections.defaultdict(list)
    parts = {}
    for path, split in said.items():
        own = os.path.splitext(os.path.relpath(path, root))[0]
        short = own.rpartition("/")[2].removeprefix("instances_")
        groups[split or (short if has_training else "train")].append(path)
        parts[path] = own

    def joined(paths: list[Path]) -> Dataset:
        return Dataset.joined([readers[path]() for path in paths], class_names)

    shared = [path for paths in groups.values() if len(paths) > 1 for path in paths]
    return Source(
        tuple(class_names),
        {split: functools.partial(joined, paths) for split, paths in groups.items()},
        {parts[path]: functools.partial(joined, [path]) for path in shared},
    )


def distinct(names: Iterable[str], oddities: Oddities) -> list[str]:
    """A class list in which a name that comes again is numbered, so that no two classes merge."""
    seen, result = collections.Counter[str](), []
    for name in names:
        seen[name] += 1
        result.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
        if seen[name] > 1:
            oddities["classes that repeat a name, kept apart"].append(result[-1])
    return result
