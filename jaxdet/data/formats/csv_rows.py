"""CSV: a row per box, in pixels, and a file per split."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

from jaxdet.data.dataset import Dataset, Object, Oddities, Record
from jaxdet.data.files import Folder, read_text
from jaxdet.data.formats.csv_text import Row, has_labels, parse
from jaxdet.data.formats.file_splits import by_file
from jaxdet.data.layout import split_of, training_first
from jaxdet.data.locating import locate
from jaxdet.data.options import ReadOptions
from jaxdet.data.source import Source
from jaxdet.errors import UserError

SUFFIXES = (".csv", ".tsv")


def find(folder: Folder) -> list[Path]:
    """A model's results may lie beside the labels, and are passed over."""
    return list(filter(has_labels, folder.ending(*SUFFIXES)))


def read(paths: Sequence[Path], folder: Folder, options: ReadOptions) -> Source:
    files = collections.defaultdict[tuple[Path, str], list[Row]](list)
    for path in training_first(paths, folder.root):
        rows = parse(path, read_text(path, options))
        for row in rows:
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
    path: Path, rows: list[Row], class_names: list[str], folder: Folder, options: ReadOptions
) -> Dataset:
    written = list(dict.fromkeys(row.file for row in rows))
    files = dict(zip(written, locate(written, path, folder, options), strict=True))
    labels = {name: label for label, name in enumerate(class_names)}
    records, places, objects, oddities = list[Record](), dict[str, int](), [], Oddities()
    for row in rows:
        file = files[row.file]
        index = places.setdefault(file or row.file, len(records))
        if index == len(records):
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
