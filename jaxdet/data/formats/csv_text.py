"""From the text of a CSV file to its rows, whatever its delimiter, title and columns."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jaxdet.data.files import finite_number, is_image, opening
from jaxdet.data.formats.csv_columns import (
    LAYOUTS,
    Columns,
    Line,
    columns_of,
    has_scores,
    refuse_unheaded,
    refuse_unknown_class,
    width_of,
)
from jaxdet.errors import UserError

_FLAGS = {"": False, "0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}
_TITLE_ROWS = 10


class Row(NamedTuple):
    file: str
    size: tuple[int, int]
    class_name: str
    box: list[float]  # Empty: the row only names its image.
    crowd: bool
    difficult: bool
    split: str


def has_labels(path: Path) -> bool:
    """Judged from its first lines."""
    try:
        lines = list(itertools.islice(_lines(path, opening(path)), 2 * _TITLE_ROWS))
    except UserError:
        return False
    for place, (_, cells) in enumerate(lines[:_TITLE_ROWS]):
        if columns := columns_of(cells):
            return not has_scores(lines[place + 1 :], columns)
    return any(_is_data(cells) for _, cells in lines)


def _delimiter(text: str) -> str:
    """The one that parts most of the first lines. Commas come last, as numbers may hold them."""
    lines = text[: 2**14].splitlines()[:50]
    scores = {mark: sum(line.count(mark) >= 4 for line in lines) for mark in "\t;|,"}
    return max(scores, key=scores.__getitem__)


def _lines(path: Path, text: str) -> Iterator[Line]:
    """Without the empty ones."""
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=_delimiter(text), skipinitialspace=True
    )
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}. Is a quote open?") from error


def _is_data(cells: list[str]) -> bool:
    return len(cells) >= 5 and is_image(cells[0])


def parse(path: Path, text: str) -> list[Row]:
    lines, decimal_comma = list(_lines(path, text)), _delimiter(text) != ","
    for place, (_, cells) in enumerate(lines[:_TITLE_ROWS]):
        if columns := columns_of(cells):
            refuse_unheaded(path, cells, lines[place + 1 :])
            body = [line for line in lines[place + 1 :] if line[1] != cells]  # Files end to end.
            if has_scores(body, columns):
                raise UserError(
                    f"{path} has a column of scores, so these look like detections.\n"
                    "If they are to serve as labels, remove that column."
                )
            refuse_unknown_class(path, cells, body, columns)
            return [_row(path, line, columns, decimal_comma) for line in body]
        if _is_data(cells):
            if place and sum(map(bool, lines[place - 1][1])) >= 5:
                break  # A header that is not understood may put the columns in any order.
            return _without_header(path, lines[place:], decimal_comma)
    raise UserError(
        f"{path}: its columns are not known.\n"
        "Head them filename, class, xmin, ymin, xmax and ymax, in any order."
    )


def _without_header(path: Path, lines: list[Line], decimal_comma: bool) -> list[Row]:
    """By the one layout that makes sense of the rows."""
    widths = collections.Counter(width_of(cells) for _, cells in lines)
    width = max((w for w in widths if w > 3), key=widths.__getitem__, default=6)
    readings, faults = [], []
    for layout in (layout for layout in LAYOUTS if len(layout) == width):
        columns = {column: place for place, column in enumerate(layout)}
        try:
            refuse_unheaded(path, list(layout), lines)
            readings.append([_row(path, line, columns, decimal_comma) for line in lines])
        except UserError as fault:
            faults.append(fault)
    if len(readings) > 1:  # Classes are numbers too.
        readings = [rows for rows in readings if all(map(_is_upright, rows))] or readings
    if len(readings) == 1 or (readings and readings[0] == readings[1]):
        return readings[0]
    if faults and not readings:
        raise faults[0]
    raise UserError(
        f"{path} has no header, and its {width} columns can be read in more than one way.\n"
        "Add a first line that names them, such as filename,class,xmin,ymin,xmax,ymax."
    )


def _is_upright(row: Row) -> bool:
    return not row.box or (row.box[2] >= row.box[0] and row.box[3] >= row.box[1])


def _row(path: Path, line: Line, columns: Columns, decimal_comma: bool) -> Row:
    line_number, values = line
    cells = {name: values[i] if i < len(values) else "" for name, i in columns.items()}

    def fault(column: str, mend: str) -> UserError:
        place = f"line {line_number}, column {1 + columns[column]}"
        return UserError(f"{path}, {place}: {column} is '{cells[column]}'. {mend}")

    def number(column: str, default: str = "") -> float:
        text = cells.get(column) or default
        if re.fullmatch(r"[1-9]\d?,\d{3}", text):
            raise fault(column, "Is that a thousand, or a fraction? Write it without a comma.")
        if (value := finite_number(text.replace(",", ".") if decimal_comma else text)) is None:
            raise fault(column, "Give a number, such as 12 or 12.5.")
        return value

    def flag(column: str) -> bool:
        if (text := cells.get(column, "").casefold().removesuffix(".0")) not in _FLAGS:
            raise fault(column, "Give 0 or 1.")
        return _FLAGS[text]

    if not cells["file"]:
        raise fault("file", "Give the image's name in every row.")
    size = round(number("height", "0")), round(number("width", "0"))
    split = re.sub(r"\W", "_", cells.get("split", "").lower())
    sized = "x2" not in columns or "y2" not in columns
    corners = ("x1", "y1", "w", "h") if sized else ("x1", "y1", "x2", "y2")
    if not any(cells[column] for column in corners):
        return Row(cells["file"], size, cells.get("class", ""), [], False, False, split)
    x1, y1, x2, y2 = map(number, corners)
    if not (class_name := cells.get("class", "object")):
        raise fault("class", "Give the box's class.")
    box = [x1, y1, x1 + x2, y1 + y2] if sized else [x1, y1, x2, y2]
    return Row(cells["file"], size, class_name, box, flag("crowd"), flag("difficult"), split)
