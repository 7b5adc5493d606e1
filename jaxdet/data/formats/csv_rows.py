"""CSV: a row per box, in pixels, and a file per split."""

import collections
import csv
import dataclasses
import functools
import io
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxdet.data.dataset import Dataset, Object, Oddities, Record
from jaxdet.data.files import Folder, is_image, opening, read_text
from jaxdet.data.formats.csv_columns import (
    Columns,
    Line,
    columns_of,
    has_scores,
    refuse_unheaded,
    refuse_unknown_class,
)
from jaxdet.data.layout import split_of, training_first
from jaxdet.data.locating import locate
from jaxdet.data.options import ReadOptions
from jaxdet.data.source import Source, by_file
from jaxdet.errors import UserError

SUFFIXES = (".csv", ".tsv")

# Without a header: keras-retinanet's columns, the same with the class first, the TF API's,
# SKU-110K's, and those of one class.
_LAYOUTS = [
    ("file", "x1", "y1", "x2", "y2", "class"),
    ("file", "class", "x1", "y1", "x2", "y2"),
    ("file", "width", "height", "class", "x1", "y1", "x2", "y2"),
    ("file", "x1", "y1", "x2", "y2", "class", "width", "height"),
    ("file", "x1", "y1", "x2", "y2"),
]
_FLAGS = {"": False, "0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}
_TITLE_ROWS = 10


class _Row(NamedTuple):
    file: str
    size: tuple[int, int]
    class_name: str
    box: list[float]  # Empty: the row only names its image.
    crowd: bool
    difficult: bool
    split: str


def find(folder: Folder) -> list[Path]:
    """A model's results may lie beside the labels, and are passed over."""

    def has_labels(path: Path) -> bool:
        try:
            lines = list(itertools.islice(_lines(path, opening(path)), 2 * _TITLE_ROWS))
        except UserError:
            return False
        for place, (_, cells) in enumerate(lines[:_TITLE_ROWS]):
            if columns := columns_of(cells):
                return not has_scores(lines[place + 1 :], columns)
        return any(_is_data(cells) for _, cells in lines)

    return list(filter(has_labels, folder.ending(*SUFFIXES)))


def read(paths: Sequence[Path], folder: Folder, options: ReadOptions) -> Source:
    files = collections.defaultdict[tuple[Path, str], list[_Row]](list)
    for path in training_first(paths, folder.root):
        for row in (rows := _parse(path, read_text(path, options))):
            files[path, row.split].append(row)
        if not rows:
            files[path, ""] = []
    class_names = sorted({row.class_name for rows in files.values() for row in rows if row.box})
    # The rows of each value in a `split` column are as a file of that name.
    readers = {
        path / split: functools.partial(_dataset, path, rows, class_names, folder, options)
        for (path, split), rows in files.items()
    }
    told = {path / split: split_of(Path(split), Path()) for path, split in files if split}
    return by_file(readers, class_names, folder.root, Oddities(), told)


def _dataset(
    path: Path, rows: list[_Row], class_names: list[str], folder: Folder, options: ReadOptions
) -> Dataset:
    written = list(dict.fromkeys(row.file for row in rows))
    files = dict(zip(written, locate(written, path, folder, options), strict=True))
    labels = {name: label for label, name in enumerate(class_names)}
    records, places, objects, oddities = list[Record](), dict[str, int](), [], Oddities()
    for row in rows:
        file = files[row.file]
        if (index := places.setdefault(file or row.file, len(records))) == len(records):
            records.append(Record(folder.name_of(file) if file else row.file, file, str(path)))
        if all(row.size) and row.size != records[index].size:
            if all(records[index].size):
                raise UserError(f"{path} gives {row.file} two sizes. Give its own in every row.")
            records[index] = records[index]._replace(size=row.size)
        if row.box:
            objects.append(Object(index, row.box, labels[row.class_name], row.crowd, row.difficult))
        elif row.class_name:  # Such as `No finding`.
            oddities["rows with a class but no box, taken as no object"].append(row.file)
    return dataclasses.replace(Dataset.of(records, objects, class_names), oddities=oddities)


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


def _parse(path: Path, text: str) -> list[_Row]:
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


def _without_header(path: Path, lines: list[Line], decimal_comma: bool) -> list[_Row]:
    """By the one layout that makes sense of the rows."""
    widths = collections.Counter(
        1 + max(place for place, cell in enumerate(cells) if cell) for _, cells in lines
    )
    width = max((w for w in widths if w > 3), key=widths.__getitem__, default=6)
    readings, faults = [], []
    for layout in (layout for layout in _LAYOUTS if len(layout) == width):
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


def _is_upright(row: _Row) -> bool:
    return not row.box or (row.box[2] >= row.box[0] and row.box[3] >= row.box[1])


def _row(path: Path, line: Line, columns: Columns, decimal_comma: bool) -> _Row:
    cells = {
        name: line[1][place] if place < len(line[1]) else "" for name, place in columns.items()
    }

    def fault(column: str, mend: str) -> UserError:
        place = f"line {line[0]}, column {1 + columns[column]}"
        return UserError(f"{path}, {place}: {column} is '{cells[column]}'. {mend}")

    def number(column: str, default: str = "") -> float:
        text = cells.get(column) or default
        if re.fullmatch(r"[1-9]\d?,\d{3}", text):
            raise fault(column, "Is that a thousand, or a fraction? Write it without a comma.")
        try:
            if math.isfinite(value := float(text.replace(",", ".") if decimal_comma else text)):
                return value
        except ValueError:
            pass
        raise fault(column, "Give a number, such as 12 or 12.5.")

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
        return _Row(cells["file"], size, cells.get("class", ""), [], False, False, split)
    x1, y1, x2, y2 = map(number, corners)
    if not (class_name := cells.get("class", "object")):
        raise fault("class", "Give the box's class.")
    box = [x1, y1, x1 + x2, y1 + y2] if sized else [x1, y1, x2, y2]
    return _Row(cells["file"], size, class_name, box, flag("crowd"), flag("difficult"), split)
