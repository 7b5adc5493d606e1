"""Reading a COCO results file: the detections of any system, on a dataset's images."""

import collections
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, NamedTuple

import hotcoco
import msgspec
import numpy as np

from jaxdet.data.dataset import Dataset
from jaxdet.data.files import read_text
from jaxdet.data.formats.coco_json import as_id, explained
from jaxdet.data.formats.coco_outlines import as_mask
from jaxdet.data.masks import Rle, as_rle
from jaxdet.data.options import ReadOptions
from jaxdet.data.writers.coco import category_ids
from jaxdet.data.writers.exported import image_ids
from jaxdet.errors import UserError, first_few
from jaxdet.structs import Instances

_Number = Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]


class _Row(msgspec.Struct, gc=False):
    image_id: int | float | str
    category_id: int | float | str
    score: _Number
    bbox: tuple[_Number, _Number, _Number, _Number] | None = None
    segmentation: Any = None
    file_name: str | None = None


class Results(NamedTuple):
    """For each image of the dataset."""

    detections: list[Instances]
    masks: list[list[Rle]] | None


def _unique(names: Sequence[str]) -> dict[str, int]:
    counts = collections.Counter(names)
    return {name: index for index, name in enumerate(names) if counts[name] == 1}


def _look_up(path: Path, key: str, wanted: Sequence[str], places: Mapping[str, int]) -> list[int]:
    if strange := [text for text in dict.fromkeys(wanted) if text not in places]:
        raise UserError(
            f"{path}: the dataset has no {key} {first_few(strange, 3)}. Its own are "
            f"{first_few([*places], 3)}.\nGive the data.path and the --split that it is for."
        )
    return [places[text] for text in wanted]


def _images(path: Path, rows: Sequence[_Row], dataset: Dataset) -> list[int]:
    """By their files, if every row names one; else by id, or by the stem that stands for one."""
    names = [PurePosixPath(record.name) for record in dataset.records]
    if all(row.file_name for row in rows):
        places = _unique([name.name for name in names]) | _unique([*map(str, names)])
        files = [str(row.file_name).replace("\\", "/") for row in rows]
        return _look_up(
            path, "image", [f if f in places else f.rpartition("/")[2] for f in files], places
        )
    ids, wanted = _unique([*map(str, image_ids(dataset))]), [str(as_id(r.image_id)) for r in rows]
    stems = _unique([name.stem for name in names])
    is_by_stem = not ids.keys() >= {*wanted} and stems.keys() >= {*wanted}
    return _look_up(path, "image_id", wanted, stems if is_by_stem else ids)


def _mask(path: Path, number: int, row: _Row, size: tuple[int, int]) -> Rle:
    try:
        mask, _ = as_mask(row.segmentation, size)
    except ValueError as error:
        raise UserError(f"{path}, row {number}: its `segmentation` is wrong: {error}.") from error
    rle = as_rle(np.zeros(size, np.uint8) if mask is None else mask, size)
    return hotcoco.mask.frPyObjects(rle, *size) if isinstance(rle["counts"], list) else rle


def read_results(path: Path, dataset: Dataset, has_every_class: bool = True) -> Results:
    """Ids are as `eval --results` writes them. A row with a mask needs no box.

    Without `has_every_class`, rows of classes that the dataset lacks are left out, not refused.
    """
    data = read_text(path, ReadOptions()).encode()
    if data.lstrip().startswith(b"{"):
        raise UserError(f"{path} is not a results file, which is a list of detections.")
    with explained(path, data):
        rows = msgspec.json.decode(data, type=list[_Row], strict=False)
    classes = {str(id): label for label, id in enumerate(category_ids(dataset)) if id is not None}
    rows = [row for row in rows if has_every_class or str(as_id(row.category_id)) in classes]
    labels = _look_up(path, "category_id", [str(as_id(row.category_id)) for row in rows], classes)
    by_image, has_masks = (
        [list[tuple]() for _ in dataset.records],
        any(r.segmentation for r in rows),
    )
    for number, (row, image) in enumerate(zip(rows, _images(path, rows, dataset), strict=True)):
        mask: Any = _mask(path, number, row, dataset.records[image].size) if has_masks else None
        if not (row.bbox or row.segmentation):
            raise UserError(f"{path}, row {number}: it has neither a `bbox` nor a `segmentation`.")
        x, y, width, height = row.bbox or hotcoco.mask.toBbox(mask)
        if min(width, height) < 0:
            raise UserError(f"{path}, row {number}: its `bbox` is not x, y, width and height.")
        by_image[image].append((row.score, labels[number], (x, y, x + width, y + height), mask))
    detections, masks = [], []
    for own in by_image:
        scores, own_labels, boxes, rles = zip(*own, strict=True) if own else [()] * 4
        detections.append(Instances.of(boxes, own_labels, scores=np.array(scores, np.float32)))
        masks.append(list(rles))
    return Results(detections, masks if has_masks else None)
