"""COCO JSON in the official layout: `annotations/instances_SPLIT.json` and `SPLIT/`."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from jaxdet.data.dataset import Dataset, Id
from jaxdet.data.masks import Rle, as_segmentation
from jaxdet.data.writers.exported import Splits, class_ids, image_ids, named_images, put
from jaxdet.errors import printable
from jaxdet.runtime import scratch_file
from jaxdet.structs import Instances

LOSES = ()


def write(splits: Splits, folder: Path) -> None:
    numbers = class_ids(splits, least=0)
    for split, dataset in splits.items():
        ids, images = image_ids(dataset), []
        for index, name, data in named_images(dataset):
            put(folder / split / name, data)
            height, width = dataset.records[index].size
            images.append(dict(id=ids[index], file_name=name, height=height, width=width))
        classes = zip(numbers, dataset.class_names, strict=True)
        categories = [dict(id=id, name=name, supercategory=name) for id, name in classes]
        # Encoded one by one, since as Python lists polygons take ten times the memory.
        rows = [msgspec.Raw(msgspec.json.encode(r)) for r in _annotations(dataset, ids, numbers)]
        content = dict(info={}, licenses=[], images=images, annotations=rows, categories=categories)
        put(folder / "annotations" / f"instances_{split}.json", msgspec.json.encode(content))


def category_ids(dataset: Dataset) -> list[Id | None]:
    """Those of results: the annotations' own, or counted from 1. None: they lack that class."""
    own, names = dataset.class_ids, dataset.class_names
    return [own.get(name) if own else 1 + i for i, name in enumerate(names)]


def result_rows(
    image: tuple[Id, str],
    found: Instances,
    categories: Sequence[tuple[Id | None, str]],
    masks: Sequence[Rle] | None,
) -> Iterator[dict[str, Any]]:
    """Each id goes with its name, so that the rows cannot be taken for another split's."""
    for i, (x1, y1, x2, y2) in enumerate(found.boxes.tolist()):
        category, name = categories[found.labels[i]]
        if category is not None:
            yield dict(
                image_id=image[0],
                category_id=category,
                bbox=[x1, y1, x2 - x1, y2 - y1],
                score=found.scores[i].item(),
                **(dict(segmentation=masks[i]) if masks else {}),
                file_name=printable(image[1]),
                category_name=name,
            )


class Results:
    """A results file, in the ids of the dataset's own annotations, or those that `write` gives.

    Its rows wait on disk, since the masks of a large split would not fit in memory.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._images = [*zip(image_ids(dataset), (r.name for r in dataset.records), strict=True)]
        self._categories = [*zip(category_ids(dataset), dataset.class_names, strict=True)]
        self._rows = scratch_file(self)

    def add(self, index: int, found: Instances, masks: Sequence[Rle] | None) -> None:
        for row in result_rows(self._images[index], found, self._categories, masks):
            self.extend(msgspec.json.encode(row))

    def extend(self, rows: bytes) -> None:
        self._rows.write(b"," * bool(rows and self._rows.tell()) + rows)

    def rows(self) -> bytes:
        """Those so far, as `extend` takes them."""
        self._rows.seek(0)
        return self._rows.read()

    def write(self, path: Path) -> None:
        self._rows.seek(0)
        with path.open("wb") as file:
            file.write(b"[")
            shutil.copyfileobj(self._rows, file)
            file.write(b"]")


def _annotations(dataset: Dataset, ids: list[Id], numbers: list[int]) -> Iterator[dict[str, Any]]:
    number = 0  # pycocotools takes an id of 0 for no match.
    for index, record in enumerate(dataset.records):
        for row, mask in zip(dataset.rows(index), dataset.masks(index), strict=True):
            x1, y1, x2, y2 = row["box"].tolist()
            crowd = bool(row["crowd"] or row["difficult"])
            yield dict(
                id=(number := number + 1),
                image_id=ids[index],
                category_id=numbers[row["label"]],
                bbox=[round(value, 4) for value in (x1, y1, x2 - x1, y2 - y1)],
                area=float(row["area"]) or round((x2 - x1) * (y2 - y1), 4),
                iscrowd=int(crowd),
                segmentation=[] if mask is None else as_segmentation(mask, record.size, crowd),
            )
