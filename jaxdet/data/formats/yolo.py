"""YOLO text: a file of labels per image, with rows `class x y width height` as shares of its size.

Splits and names come from a `data.yaml` or a `.data` file. Without one, splits come from lists such
as `train.txt`, else from folders, and names from a `.names` file or `classes.txt`.
"""

import collections
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from jaxdet.data.dataset import Dataset, Object, Oddities, Record
from jaxdet.data.files import Folder, is_image
from jaxdet.data.formats.yolo_files import Item, Labels, first_line
from jaxdet.data.formats.yolo_project import SUFFIXES as PROJECTS
from jaxdet.data.formats.yolo_project import Project, has_keys, read_names, read_project
from jaxdet.data.formats.yolo_rows import Row, read_rows
from jaxdet.data.images import Size
from jaxdet.data.layout import split_of
from jaxdet.data.masks import Polygons
from jaxdet.data.options import ReadOptions
from jaxdet.data.source import Source, distinct, numbered
from jaxdet.errors import UserError

SUFFIXES = (*PROJECTS, ".txt")


def find(folder: Folder) -> list[Path]:
    """The dataset's own file if it has one; else its lists; else the root, if it holds labels."""
    # Training logs such as `args.yaml` have keys like `val` too, but no `names`.
    for suffixes, names in ((".yaml", ".yml"), "names"), ((".data",), "names|classes"):
        keys = names, r"train\w*|val\w*|test|default"
        if projects := [path for path in folder.ending(*suffixes) if has_keys(path, *keys)]:
            return projects
    texts = folder.ending(".txt")
    if not texts:
        return []
    stems = {os.path.splitext(os.path.basename(image))[0] for image in folder.images()}
    if not any(path.stem in stems for path in texts):
        return []
    lists = [p for p in texts if p.stem not in stems and split_of(Path(p.name), Path())]
    return [path for path in lists if is_image(first_line(path))] or [folder.root]


def read(paths: Sequence[Path], folder: Folder, options: ReadOptions) -> Source:
    oddities, labels = Oddities(), Labels(folder, options)
    if paths[0].suffix.lower() in PROJECTS and paths[0].is_file():
        project = read_project(_only_project(paths), folder, options, oddities)
    else:
        project = Project({}, None)
        for path in paths:
            project.splits.setdefault(split_of(path, folder.root) or "train", []).append(path)
    splits = {
        split: list(dict.fromkeys(item for place in places for item in labels.items(place)))
        for split, places in project.splits.items()
    }
    items = [item for split in splits.values() for item in split]
    if list(paths) == [folder.root]:
        splits = _by_folder(items, next(iter(splits)), oddities)
    files = {item.labels for item in items if item.image and item.labels}
    oddities["label files with no image in any split, left out"] = labels.unused(files)

    rows = functools.cache(lambda file: read_rows(Path(file), options, project.keypoints))
    given = project.names
    if options.label_map:
        given = read_names(Path(options.label_map).expanduser(), folder, options)
    homes = dict.fromkeys(os.path.dirname(item.labels) for item in items if item.labels in files)
    written = {home: tuple(given or labels.names_near(Path(home))) for home in homes}
    if unnamed := [file for file in files if not written[os.path.dirname(file)]]:
        numbers = numbered((row.label for file in unnamed for row in rows(file)), options)
        written = {home: names or tuple(numbers) for home, names in written.items()}
        oddities["classes known only by number, for want of a classes.txt"] = numbers
    class_names, tables = _classes(tuple(given or ()), written, oddities)
    readers = {
        split: functools.partial(_dataset, items, rows, tables, class_names)
        for split, items in splits.items()
    }
    return Source(class_names, readers, oddities=oddities)


def _classes(
    given: tuple[str, ...], written: dict[str, tuple[str, ...]], oddities: Oddities
) -> tuple[tuple[str, ...], dict[str, list[int]]]:
    """All the names, and what each folder's class numbers mean: it may have a list of its own."""
    lists = dict.fromkeys([given, *written.values()])
    apart = {names: distinct(names, oddities) for names in lists}
    class_names = tuple(dict.fromkeys(name for names in apart.values() for name in names))
    labels = {name: label for label, name in enumerate(class_names)}
    tables = {home: [labels[name] for name in apart[names]] for home, names in written.items()}
    return class_names, tables


def _dataset(
    items: list[Item],
    rows: Callable[[str], list[Row]],
    tables: dict[str, list[int]],
    class_names: Sequence[str],
) -> Dataset:
    records, objects = [], []
    for index, (name, image, file) in enumerate(items):
        found = rows(file) if image and file else []
        table = tables.get(os.path.dirname(file), [])
        for number, row in enumerate(found):
            if row.label >= len(table):
                raise UserError(
                    f"{file}, line {row.line}: the class is {row.label}, but there are only "
                    f"{len(table)} names.\nClasses count from 0. Mend the row, or add its name."
                )
            mask = number if row.polygon else -1
            objects.append(
                Object(index, row.box, table[row.label], difficult=row.boxless, mask=mask)
            )
        records.append(Record(name, image, file, masks=functools.partial(_polygons, found)))
    return Dataset.of(records, objects, class_names)


def _only_project(paths: Sequence[Path]) -> Path:
    depth = min(len(path.parts) for path in paths)
    nearest = [path for path in paths if len(path.parts) == depth]
    if len(nearest) > 1:
        raise UserError(
            f"data.path: {nearest[0]} and {nearest[1]} each describe a dataset. Name one."
        )
    return nearest[0]


def _by_folder(items: list[Item], default: str, oddities: Oddities) -> dict[str, list[Item]]:
    splits: dict[str | None, list[Item]] = collections.defaultdict(list)
    split = functools.cache(lambda place: split_of(Path(place), Path()))
    for item in items:
        if item.labels or "runs" not in item.name.split("/"):  # Ultralytics' own plots.
            splits[split(item.name.rpartition("/")[0])].append(item)
    if loose := splits.pop(None, []):
        if splits:
            unlabelled = [item.name for item in loose if not item.labels]
            oddities["images in no split and with no labels, left out"] = unlabelled
            loose = [item for item in loose if item.labels]
            oddities["images in no split's folder, taken as train"] = [item.name for item in loose]
        splits["train" if splits else default] += loose
    return {str(name): items for name, items in splits.items() if items}


def _polygons(rows: list[Row], numbers: Sequence[int], size: Size) -> list[Polygons]:
    return [[np.reshape(rows[number].polygon, (-1, 2)) * size[::-1]] for number in numbers]
