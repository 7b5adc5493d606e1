"""Examples, datasets, and the source that a format's reader returns."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxdet.errors import UserError, first_few
from jaxdet.structs import Instances

log = logging.getLogger(__name__)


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
    digest: bytes = b""  # Of the image file, where it is known.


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

    def for_scoring(self, class_names: Sequence[str], title: str = "The dataset") -> "Dataset":
        """With a model's classes; refused if that leaves nothing to score."""
        if not self.box_counts().any():
            raise UserError(f"{title} has no labels, so it cannot be scored.")
        if unknown := sorted(set(self.class_names) - set(class_names)):
            log.warning("Classes that the model lacks, left unscored: %s", first_few(unknown))
        dataset = self if self.class_names == tuple(class_names) else self.with_classes(class_names)
        if all(record.truth.ignored().all() for record in dataset.records):
            raise UserError(
                f"{title} has nothing to score: its objects are all marked difficult, or are not "
                f"of the model's classes ({first_few(class_names)})."
            )
        return dataset


class Source(NamedTuple):
    """All the splits of a dataset. Each is read only when it is needed."""

    class_names: tuple[str, ...]
    splits: Mapping[str, Callable[[], list[Record]]]
