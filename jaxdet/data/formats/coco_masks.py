"""COCO's `segmentation`, in the forms that writers give it."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import hotcoco
import msgspec
import numpy as np

from jaxdet.data.files import stamp
from jaxdet.data.formats.coco_json import JsonFile
from jaxdet.data.images import Size
from jaxdet.data.masks import Mask, Polygons, Rle
from jaxdet.data.options import ReadOptions
from jaxdet.errors import UserError


def as_mask(outline: Any, size: Size) -> tuple[Polygons | Rle | None, int]:
    """With the number of polygons left out as too short. `ValueError` if it is damaged."""
    if not outline:
        return None, 0
    try:
        if isinstance(outline, dict):
            rle = {"size": outline["size"], "counts": outline["counts"]}
            if all(size) and tuple(rle["size"]) != size:
                raise ValueError("it is not of its image's size")
            hotcoco.mask.area(rle)  # Which checks the run lengths.
            return rle, 0
        # One polygon may be written flat, or as its points.
        is_one = all(not isinstance(part, list) or len(part) == 2 for part in outline)
        parts = [np.array(part, float).ravel() for part in ([outline] if is_one else outline)]
    except (KeyError, TypeError, OverflowError) as error:
        raise ValueError("it is neither polygons nor RLE") from error
    if not all((abs(part) < 1e12).all() for part in parts):
        raise ValueError("a coordinate is not a number")
    polygons = [part[: len(part) // 2 * 2].reshape(-1, 2) for part in parts if len(part) >= 6]
    return polygons or None, sum(0 < len(part) < 6 for part in parts)


def box_and_area(mask: Polygons | Rle) -> tuple[tuple[float, ...], float]:
    """The box is COCO's: x, y, width and height."""
    if isinstance(mask, dict):
        return tuple(hotcoco.mask.toBbox(mask)), float(hotcoco.mask.area(mask))
    points = np.concatenate(mask)
    return (*points.min(0), *np.ptp(points, axis=0)), sum(map(_polygon_area, mask))


def _polygon_area(points: np.ndarray) -> float:
    x, y = (points - points[0]).T
    return abs(x[:-1] @ y[1:] - x[1:] @ y[:-1]) / 2


class _Outlined(msgspec.Struct):
    segmentation: Any = None


class Masks:
    """Reads masks from their places in the file."""

    def __init__(self, path: Path, spans: bytes, options: ReadOptions) -> None:
        self._path, self._options, self._stamp = path, options, stamp(path)
        self._spans = np.frombuffer(spans, np.int64).reshape(-1, 2)

    @functools.cached_property
    def _file(self) -> JsonFile:
        return JsonFile.open(self._path, self._options)

    def __call__(self, numbers: Sequence[int], size: Size) -> Iterator[Mask | None]:
        if stamp(self._path) != self._stamp:
            raise UserError(f"{self._path} has changed since it was opened. Run this again.")
        for number in numbers:
            start, end = self._spans[number]
            try:
                item = msgspec.json.decode(self._file.data[start:end], type=_Outlined)
                mask, _ = as_mask(item.segmentation, size)
            except ValueError as error:
                place = f"{self._path}, annotations[{number}]"
                raise UserError(f"{place}: its mask is damaged: {error}.") from error
            yield mask
