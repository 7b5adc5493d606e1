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
        others = (*TRAINING, self.named, "default") if split == "train" else others  # CVAT's word.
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


def by_file(
    readers: Mapping[Path, Reader],
    class_names: Sequence[str],
    root: Path,
    oddities: Oddities,
    told: Mapping[Path, str | None] | None = None,
) -> Source:
    """For formats with a file per split, whose name or folder says which unless `told` does.

    Files that say nothing may be the whole from which the splits were drawn. Beside a training
    file they stand apart, under their own names. Otherwise they are `train`, less the other splits.
    """
    said = {path: split_of(path, root) for path in readers} | dict(told or {})
    has_training = any(split in TRAINING for split in said.values())
    names = {path: os.path.splitext(os.path.relpath(path, root))[0] for path in readers}
    groups = collections.defaultdict(list)
    for path, split in said.items():
        short = os.path.basename(names[path]).removeprefix("instances_")
        groups[split or (short if has_training else "train")].append(path)

    def joined(paths: list[Path]) -> Dataset:
        parts, owners = [readers[path]() for path in paths], dict[str, Path]()
        for path, part in zip(paths, parts, strict=True) if len(paths) > 1 else ():
            for record in part.records:
                if record.file and (other := owners.setdefault(str(record.file), path)) != path:
                    raise UserError(
                        f"{other} and {path} are taken for one split, but both label {record.name}."
                        "\nMove one away, or name the right file in data.path."
                    )
        return Dataset.joined(parts, class_names)

    def remainder() -> Dataset:
        whole, others = joined(groups["train"]), (readers[p]() for p in said if said[p])
        taken = {str(record.file) for other in others for record in other.records if record.file}
        rest = whole.take([i for i, r in enumerate(whole.records) if str(r.file) not in taken])
        left = [record.name for record in whole.records if str(record.file) in taken]
        more = Oddities(rest.oddities, {"images left out, as another split has them": left})
        return dataclasses.replace(rest, oddities=more)

    splits: dict[str, Reader] = {s: functools.partial(joined, paths) for s, paths in groups.items()}
    if not has_training and "train" in groups and len(groups) > 1:
        splits["train"] = remainder
    shared = {split: paths for split, paths in groups.items() if len(paths) > 1}
    told_of = {f"files joined as '{s}'": [names[p] for p in paths] for s, paths in shared.items()}
    parts = {names[p]: functools.partial(joined, [p]) for paths in shared.values() for p in paths}
    return Source(tuple(class_names), splits, parts, Oddities(oddities, told_of))


def distinct(names: Iterable[str], oddities: Oddities) -> list[str]:
    """A class list in which a name that comes again is numbered, so that no two classes merge."""
    seen, result = collections.Counter[str](), []
    for name in names:
        seen[name] += 1
        result.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
        if seen[name] > 1:
            oddities["classes that repeat a name, kept apart"].append(result[-1])
    return result
