"""Writing a COCO results file, which `data/results.py` reads."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from jaxdet.data.dataset import Dataset, Id
from jaxdet.data.masks import Rle
from jaxdet.data.writers.exported import image_ids
from jaxdet.errors import printable
from jaxdet.runtime import scratch_file
from jaxdet.structs import Instances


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


class ResultsWriter:
    """It uses the ids of the dataset's own annotations, or those that `coco.write` gives.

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
