"""A source: all the splits of a dataset, as a format's reader gives them."""

import collections
import contextlib
import dataclasses
import functools
import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Self

from jaxdet.data.dataset import Dataset, Oddities
from jaxdet.data.layout import TRAINING, VALIDATION
from jaxdet.data.options import ReadOptions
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
        others: Sequence[str] = ()
        if split == "train":
            others = (*TRAINING, self.named, "default")  # The last is CVAT's word.
        elif split in (*VALIDATION, "eval"):
            others = VALIDATION
        names = {n.lower(): n for n in self.splits} | {n: n for n in (*self.parts, *self.splits)}
        return next((names[name] for name in (split, *others) if name in names), None)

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


def distinct(names: Iterable[str], oddities: Oddities) -> list[str]:
    """A class list in which a name that comes again is numbered, so that no two classes merge."""
    seen, result = collections.Counter[str](), []
    for name in names:
        seen[name] += 1
        result.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
        if seen[name] > 1:
            oddities["classes that repeat a name, kept apart"].append(result[-1])
    return result


def numbered(labels: Iterable[int], options: ReadOptions) -> list[str]:
    """Names for classes that have none. It stops one past `max_classes`, which is refused later."""
    count = 1 + max(labels, default=-1)
    return list(map(str, range(min(count, options.max_classes + 1))))
