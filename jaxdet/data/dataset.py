"""Examples and datasets. A dataset's objects are one table, so that a million cost little."""

import collections
import dataclasses
import functools
import itertools
import logging
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

import hotcoco
import numpy as np

from jaxdet.conventions import ANY_CLASS, respelt
from jaxdet.data.files import Blob
from jaxdet.data.images import Inspection, Size, read_annotated
from jaxdet.data.masks import SIDE, Mask, Rle, as_rle, over_box
from jaxdet.errors import UserError, first_few

if TYPE_CHECKING:
    from jaxdet.structs import Instances

log = logging.getLogger(__name__)

Id = int | str


class Example(NamedTuple):
    name: str
    image: np.ndarray  # uint8 `[h, w, 3]`, RGB.
    truth: "Instances"  # Unpadded, in the pixels of `image`.


class NamedExample(Example):
    """One that knows its classes, and so shows itself in a notebook."""

    class_names: tuple[str, ...] = ()

    def _repr_png_(self) -> bytes:
        from jaxdet.viz.drawing import SHOWN, draw, encode  # As in `Dataset.truth`.

        # `_replace` makes one that has lost them.
        names = self.class_names or [*map(str, range(1 + self.truth.labels.max(initial=0)))]
        return encode(draw(self.image, self.truth, names, SHOWN), ".png")


class Record(NamedTuple):
    """An image whose pixels are not read yet."""

    name: str
    file: Blob | None  # None, until the dataset is checked: no such image was found.
    annotation: str  # Where its objects are written. Empty: nowhere, so it is background.
    size: Size = (0, 0)  # 0 until it is measured, where the annotation does not state it.
    id: Id | None = None  # The annotation's own.
    masks: Callable[[Sequence[int], Size], Iterable[Mask | None]] | None = None  # By `Object.mask`.
    rotate: bool = True  # Whether its EXIF rotation applies.
    seen: Inspection | None = None  # None: it has not been decoded yet.

    def pixels(self, reduction: int = 1) -> np.ndarray:
        assert self.file is not None
        return read_annotated(self.file, self.size, self.rotate, reduction)


class Object(NamedTuple):
    """A row of `Dataset.objects`."""

    image: int
    box: Sequence[float]
    label: int
    crowd: bool = False
    difficult: bool = False
    area: float = 0.0  # 0: that of the box.
    mask: int = -1  # What `Record.masks` knows it by. -1: it has none.


OBJECT = np.dtype([*zip(Object._fields, ["i4", "4f8", "i4", "?", "?", "f8", "i4"], strict=True)])


class Oddities(collections.defaultdict[str, list[str]]):
    """Things that do not stop a run, by kind, each with the name of its file."""

    def __init__(self, *others: Mapping[str, list[str]]) -> None:
        super().__init__(list)
        for kind, names in (item for other in others for item in other.items() if item[1]):
            self[kind] += names

    def __reduce__(self) -> tuple:
        return Oddities, (dict(self),)

    def report(self, where: str) -> None:
        for kind, names in self.items():
            if names:
                examples = first_few(list(dict.fromkeys(names)), 3)
                log.warning("%s: %s: %d (%s)", where, kind, len(names), examples)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Dataset:
    """One split, with random access. Annotations are in memory; images are read when asked for."""

    records: Sequence[Record]
    objects: np.ndarray  # Of `OBJECT`, in the order of their images.
    class_names: tuple[str, ...]
    class_ids: Mapping[str, Id] = dataclasses.field(default_factory=dict)  # The file's own.
    oddities: Oddities = dataclasses.field(default_factory=Oddities)

    @classmethod
    def of(
        cls, records: Sequence[Record], objects: Sequence[Object], class_names: Iterable[str]
    ) -> Self:
        table = np.array(objects, OBJECT)
        return cls(records, table[np.argsort(table["image"], kind="stable")], tuple(class_names))

    @classmethod
    def joined(cls, parts: Sequence["Dataset"], class_names: Sequence[str]) -> "Dataset":
        """One after another, with their classes matched by name."""
        parts = [part.with_classes(class_names) for part in parts]
        if len(parts) == 1:
            return parts[0]
        objects = np.concatenate([part.objects for part in parts])
        firsts = np.cumsum([0, *map(len, parts[:-1])])
        objects["image"] += np.repeat(firsts, [len(part.objects) for part in parts])
        records = [record for part in parts for record in part.records]
        ids = parts[0].class_ids if all(p.class_ids == parts[0].class_ids for p in parts) else {}
        return cls(
            records, objects, tuple(class_names), ids, Oddities(*(p.oddities for p in parts))
        )

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Example:
        example = NamedExample(*self.example(range(len(self))[operator.index(index)]))
        example.class_names = self.class_names
        return example

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        classes = len(self.class_names)
        return f"Dataset({len(self)} images, {len(self.objects)} boxes, {classes} classes)"

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        return np.concatenate(
            [[0], np.bincount(self.objects["image"], minlength=len(self)).cumsum()]
        )

    @functools.cached_property
    def has_masks(self) -> bool:
        return bool((self.objects["mask"] >= 0).any())

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """`[n, 2]`: heights and widths."""
        sides = itertools.chain.from_iterable([record.size for record in self.records])
        # Until it is checked, a stated size may be anything.
        return np.fromiter(sides, float).clip(-(2**30), 2**30).astype(int).reshape(-1, 2)

    @functools.cached_property
    def ignored(self) -> np.ndarray:
        """Which of `objects` are ignore regions."""
        return self.objects["crowd"] | self.objects["difficult"]

    def box_counts(self) -> np.ndarray:
        return np.diff(self._starts)

    def class_counts(self) -> tuple[np.ndarray, np.ndarray]:
        """The images and the boxes of each class, without ignore regions."""
        objects, classes = self.objects.compress(~self.ignored), len(self.class_names)
        pairs = np.unique(objects["image"].astype(np.int64) * classes + objects["label"])
        images = np.bincount(pairs % classes, minlength=classes)
        return images, np.bincount(objects["label"], minlength=classes)

    def most_objects(self) -> int:
        """The most that a detector has to find in one image."""
        return int(np.bincount(self.objects["image"][~self.ignored], minlength=1).max())

    def rows(self, index: int) -> np.ndarray:
        return self.objects[self._starts[index] : self._starts[index + 1]]

    def truth(self, index: int) -> "Instances":
        """An image's objects, without their masks."""
        from jaxdet.structs import Instances  # JAX takes longer to import than COCO to reopen.

        rows = self.rows(index)
        boxes, areas = rows["box"], None
        if rows["area"].any():
            areas = np.where(rows["area"] > 0, rows["area"], (boxes[:, 2:] - boxes[:, :2]).prod(1))
        ignore = rows["crowd"] | rows["difficult"]
        return Instances.of(boxes, rows["label"].copy(), ignore=ignore, areas=areas)

    def masks(self, index: int) -> Iterator[Mask | None]:
        """The mask of each of an image's objects, as its file holds it."""
        record, known_by = self.records[index], self.rows(index)["mask"].tolist()
        wanted = [number for number in known_by if number >= 0]
        found = iter(record.masks(wanted, record.size) if record.masks and wanted else ())
        return (next(found) if number >= 0 else None for number in known_by)

    def outlined_truth(self, index: int) -> tuple["Instances", list[Rle]]:
        """What masks are scored against. An object that has none is an ignore region, its box."""
        truth, masks, rows = self.truth(index), list(self.masks(index)), self.rows(index)
        corners = rows["box"][:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
        rles = [
            as_rle([box] if mask is None else mask, self.records[index].size)
            for mask, box in zip(masks, corners, strict=True)
        ]
        areas = np.where(rows["area"] > 0, rows["area"], hotcoco.mask.area(rles))
        ignore = truth.ignore | np.array([mask is None for mask in masks], bool)
        return truth.replace(ignore=ignore, areas=areas), rles

    def example(
        self, index: int, masks: bool = True, side: int = SIDE, reduction: int = 1
    ) -> Example:
        """With a `reduction`, which only a JPEG can have, the truth is in the fewer pixels too."""
        record, truth = self.records[index], self.truth(index)
        if masks and self.has_masks:
            pairs = zip(self.masks(index), self.rows(index)["box"], strict=True)
            squares = [over_box(mask, box, record.size, side) for mask, box in pairs]
            truth = truth.replace(masks=np.array(squares, np.uint8).reshape(-1, side, side))
        if reduction > 1:
            truth = truth.replace(boxes=truth.boxes / reduction, areas=None)
        return Example(record.name, record.pixels(reduction), truth)

    def take(self, indices: Sequence[int] | np.ndarray) -> Self:
        """Those images, in that order."""
        indices = np.asarray(indices, int)
        counts = self.box_counts()[indices]
        shifts = np.repeat(self._starts[indices] - (counts.cumsum() - counts), counts)
        objects = self.objects.take(shifts + np.arange(counts.sum()))
        objects["image"] = np.repeat(np.arange(len(indices)), counts)
        records = [self.records[index] for index in indices.tolist()]
        return dataclasses.replace(self, records=records, objects=objects)

    def with_classes(
        self, class_names: Sequence[str], becomes: Mapping[str, str | None] | None = None
    ) -> Self:
        """Number the classes as in another list, by name. Objects of other classes are left out.

        `becomes` gives classes new names first. None makes ignore regions for every class.
        """
        if self.class_names == tuple(class_names) and not becomes:
            return self
        becomes, absent = becomes or {}, ANY_CLASS - 1
        places = {name: label for label, name in enumerate(class_names)} | {None: ANY_CLASS}
        table = [places.get(becomes.get(name, name), absent) for name in self.class_names]
        labels = np.array([*table, ANY_CLASS])[self.objects["label"]]
        objects = self.objects.compress(labels != absent)
        objects["label"] = labels[labels != absent]
        objects["crowd"] |= objects["label"] == ANY_CLASS
        renamed = {becomes.get(name, name): id for name, id in reversed([*self.class_ids.items()])}
        ids = {name: renamed[name] for name in class_names if name in renamed}
        return dataclasses.replace(
            self, objects=objects, class_names=tuple(class_names), class_ids=ids
        )

    def for_model(self, class_names: Sequence[str]) -> Self:
        """With a model's classes. Those that only one of the two has are reported."""
        spellings = respelt(self.class_names, class_names)
        own = {spellings.get(name, name) for name in self.class_names}
        if unknown := sorted(own - set(class_names)):
            log.warning("Classes that the model lacks, left unscored: %s", first_few(unknown))
        if absent := [name for name in class_names if name not in own]:
            log.warning("Classes that the dataset lacks, left unscored: %s", first_few(absent))
        return self.with_classes(class_names, spellings)

    def for_scoring(self, class_names: Sequence[str], title: str = "The dataset") -> Self:
        """With a model's classes; refused if that leaves nothing to score."""
        if not len(self.objects):
            raise UserError(f"{title} has no labels, so it cannot be scored.")
        dataset = self.for_model(class_names)
        if dataset.ignored.all():
            raise UserError(
                f"{title} has nothing to score: its objects are all ignore regions, or are not "
                f"of the model's classes ({first_few(class_names)})."
            )
        return dataset
