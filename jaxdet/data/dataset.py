"""Examples, datasets, and the source that a format's reader returns."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxdet.structs import Instances


class Example(NamedTuple):
    name: str
    image: np.ndarray  # uint8 `[h, w, 3]`, RGB.
    truth: Instances  # Unpadded, in the pixels of `image`.


class Record(NamedTuple):
    """An example whose pixels are not read yet."""

    name: str
    size: tuple[int, int]  # Height and width.
    truth: Instances
    read: Callable[[], np.ndarray]


@dataclasses.dataclass(frozen=True, repr=False)
class Dataset:
    """One split, with random access. Annotations are in memory; images are read when asked for."""

    records: Sequence[Record]
    class_names: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Example:
        record = self.records[index]
        return Example(record.name, record.read(), record.truth)

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        boxes = self.box_counts().sum()
        return f"Dataset({len(self)} images, {boxes} boxes, {len(self.class_names)} classes)"

    def box_counts(self) -> np.ndarray:
        return np.array([len(record.truth.labels) for record in self.records], int)

    def with_classes(self, class_names: Sequence[str]) -> "Dataset":
        """Number the classes as in another list, by name. Objects of other classes are left out."""
        places = {name: label for label, name in enumerate(class_names)}
        table = np.array([places.get(name, -1) for name in self.class_names], np.int32)
        records = []
        for record in self.records:
            truth = record.truth.replace(labels=table[record.truth.labels])
            records.append(record._replace(truth=truth.take(truth.labels >= 0)))
        return Dataset(records, tuple(class_names))


class Source(NamedTuple):
    """All the splits of a dataset. Each is read only when it is needed."""

    class_names: tuple[str, ...]
    splits: Mapping[str, Callable[[], list[Record]]]
