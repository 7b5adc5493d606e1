"""Reading a COCO results file: the detections of any system, on a dataset's images."""

import collections
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, NamedTuple

import hotcoco
import msgspec
import numpy as np

from jaxdet.conventions import respelt
from jaxdet.data.dataset import Dataset
from jaxdet.data.files import read_text
from jaxdet.data.formats.coco_json import JsonFile, as_id
from jaxdet.data.formats.coco_masks import as_mask
from jaxdet.data.masks import Rle, as_rle
from jaxdet.data.options import ReadOptions
from jaxdet.data.writers.coco_results import category_ids
from jaxdet.data.writers.exported import image_ids
from jaxdet.errors import UserError, first_few, printable
from jaxdet.structs import Instances

log = logging.getLogger(__name__)

_Number = Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]


class _Row(msgspec.Struct, gc=False):
    image_id: int | float | str
    category_id: int | float | str
    score: _Number
    bbox: tuple[_Number, _Number, _Number, _Number] | None = None
    segmentation: Any = None
    file_name: str | None = None
    category_name: str | None = None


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
    names = [PurePosixPath(printable(r.name)) for r in dataset.records]
    ids = [*map(str, image_ids(dataset))]
    wanted = [str(as_id(row.image_id)) for row in rows]
    if all(row.file_name for row in rows):
        places = _unique([name.name for name in names]) | _unique([*map(str, names)])
        places |= _unique([f"{name} ({id})" for name, id in zip(names, ids, strict=True)])

        def spelling(row: _Row, id: str) -> str:
            """The fullest one that the dataset knows. The id parts images of one name."""
            file = str(row.file_name).replace("\\", "/")
            spellings = f"{file} ({id})", file, file.rpartition("/")[2]
            return next((text for text in spellings if text in places), file)

        return _look_up(path, "image", [*map(spelling, rows, wanted)], places)
    stems = [name.stem for name in names]
    by_id, by_stem = _unique(ids), _unique([s.lstrip("0") or s[:1] for s in stems]) | _unique(stems)
    if not by_stem.keys() >= {*wanted}:
        return _look_up(path, "image_id", wanted, by_id)
    if not by_id.keys() >= {*wanted}:
        return _look_up(path, "image_id", wanted, by_stem)
    if any(r.id is None for r in dataset.records) and any(by_id[k] != by_stem[k] for k in wanted):
        raise UserError(
            f"{path}: the dataset has no ids, and each image_id could be a file's name or its "
            "place in the split.\nGive every row a `file_name`."
        )
    return _look_up(path, "image_id", wanted, by_id)


def _labels(
    path: Path, rows: Sequence[_Row], dataset: Dataset, is_selection: bool
) -> list[int | None]:
    """By their names, if every row has one; else by id. None: a class that is not scored."""
    if all(row.category_name for row in rows):
        places = {name: label for label, name in enumerate(dataset.class_names)}
        named = {str(row.category_name) for row in rows}
        places |= {name: places[own] for name, own in respelt(named, places).items()}
        if unknown := sorted(named - places.keys()):
            log.warning("Classes that the dataset lacks, left unscored: %s", first_few(unknown))
        return [places.get(str(row.category_name)) for row in rows]
    if is_selection and not dataset.class_ids:
        raise UserError(
            f"{path}: the dataset has no ids, so a category_id could count all its classes or the "
            "chosen ones.\nGive every row a `category_name`, or score all the classes."
        )
    places = {str(id): label for label, id in enumerate(category_ids(dataset)) if id is not None}
    wanted = [str(as_id(row.category_id)) for row in rows]
    if is_selection:
        return [places.get(id) for id in wanted]
    return [*_look_up(path, "category_id", wanted, places)]


def _mask(path: Path, number: int, row: _Row, size: tuple[int, int]) -> Rle:
    try:
        mask, _ = as_mask(row.segmentation, size)
    except ValueError as error:
        raise UserError(f"{path}, row {number}: its `segmentation` is wrong: {error}.") from error
    rle = as_rle(np.zeros(size, np.uint8) if mask is None else mask, size)
    return hotcoco.mask.frPyObjects(rle, *size) if isinstance(rle["counts"], list) else rle


def read_results(path: Path, dataset: Dataset, is_selection: bool = False) -> Results:
    """Ids are as `eval --results` writes them. A row with a mask needs no box.

    `is_selection` says that the dataset has only some of its classes, so other ids are no fault.
    """
    data = read_text(path, ReadOptions()).encode()
    if data.lstrip().startswith(b"{"):
        raise UserError(f"{path} is not a results file, which is a list of detections.")
    with JsonFile(path, data).explained():
        rows = msgspec.json.decode(data, type=list[_Row], strict=False)
    labels = _labels(path, rows, dataset, is_selection)
    by_image = [list[tuple]() for _ in dataset.records]
    has_masks = any(r.segmentation for r in rows)
    for number, (row, image) in enumerate(zip(rows, _images(path, rows, dataset), strict=True)):
        mask: Any = _mask(path, number, row, dataset.records[image].size) if has_masks else None
        if not (row.bbox or row.segmentation):
            raise UserError(f"{path}, row {number}: it has neither a `bbox` nor a `segmentation`.")
        x, y, width, height = row.bbox or hotcoco.mask.toBbox(mask)
        if min(width, height) < 0:
            raise UserError(f"{path}, row {number}: its `bbox` is not x, y, width and height.")
        if labels[number] is not None:
            by_image[image].append((row.score, labels[number], (x, y, x + width, y + height), mask))
    if 4 * (bare := sum(not own for own in by_image)) > len(dataset):
        log.warning("%s has no detection in %d of the %d images.", path, bare, len(dataset))
    detections, masks = [], []
    for own in by_image:
        scores, own_labels, boxes, rles = zip(*own, strict=True) if own else [()] * 4
        detections.append(Instances.of(boxes, own_labels, scores=np.array(scores, np.float32)))
        masks.append(list(rles))
    return Results(detections, masks if has_masks else None)
