"""COCO JSON in the official layout: `annotations/instances_SPLIT.json` and `SPLIT/`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from jaxdet.data.dataset import Dataset, Id
from jaxdet.data.masks import as_segmentation
from jaxdet.data.writers.exported import Splits, class_ids, image_ids, named_images, put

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
