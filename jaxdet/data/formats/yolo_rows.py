"""The rows of a YOLO label file: boxes, polygons, and boxes with keypoints."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jaxdet.data.files import read_text
from jaxdet.data.options import ReadOptions
from jaxdet.errors import UserError


class Row(NamedTuple):
    line: int
    label: int
    box: tuple[float, float, float, float]
    polygon: Sequence[float] = ()  # x, y, x, y, and so on.
    boxless: bool = False


def read_rows(path: Path, options: ReadOptions, keypoints: bool) -> list[Row]:
    rows = []
    for number, line in enumerate(read_text(path, options).splitlines(), 1):
        if not (line := line.partition("#")[0].strip()):
            continue
        place = f"{path}, line {number}"
        label, values = _numbers(line, place)
        if options.boxless_labels and len(values) == 4 and values[:2] == [0, 0]:
            rows.append(Row(number, label, (0, 0, 1, 1), boxless=True))
        elif len(values) == 4 or (keypoints and len(values) > 4):
            x, y, width, height = values[:4]
            box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
            rows.append(Row(number, label, box))
        elif len(values) >= 6 and len(values) % 2 == 0:
            xs, ys = values[::2], values[1::2]
            rows.append(Row(number, label, (min(xs), min(ys), max(xs), max(ys)), values))
        elif len(values) == 5:
            raise UserError(
                f"{place} has a sixth column. Is it a score?\n"
                "These look like detections. If they are to serve as labels, remove that column."
            )
        else:
            raise UserError(
                f"{place} has {1 + len(values)} numbers.\n"
                "Give a class, then x, y, width and height, or the points of a polygon."
            )
    return rows


def _numbers(line: str, place: str) -> tuple[int, list[float]]:
    """The class, and the rest."""
    if "," in line and "." not in line and re.search(r"\d,\d+[\s;]+-?\d", line):
        raise UserError(f"{place}: its numbers have decimal commas. Write them with points.")
    try:
        label, *values = map(float, line.replace(",", " ").split())
    except ValueError:
        raise UserError(
            f"{place} is '{line[:60]}'. Give five numbers: class, x, y, width and height."
        ) from None
    if not label.is_integer() or label < 0 or not all(map(math.isfinite, values)):
        raise UserError(
            f"{place} is '{line[:60]}'. Give a whole class number from 0, then finite numbers."
        )
    return int(label), values
