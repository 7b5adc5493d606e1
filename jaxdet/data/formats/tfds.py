"""Prepared TensorFlow Datasets, in ArrayRecord or TFRecord, with the layout of `voc` or `coco`.

The folder is read directly. TFDS's own reader needs TensorFlow for TFRecords, and imports whatever
modules `features.json` names.
"""

import functools
import glob
from collections.abc import Sequence
from pathlib import Path

import msgspec

from jaxdet.data.dataset import Dataset, Oddities
from jaxdet.data.files import Folder, read_bytes, read_lines
from jaxdet.data.formats.examples import (
    Entry,
    Index,
    as_dataset,
    entries_of,
    index_of,
    require_all_shards,
)
from jaxdet.data.formats.features import Features
from jaxdet.data.formats.record_files import ArrayRecordFile, Spool, TFRecordFile
from jaxdet.data.options import ReadOptions
from jaxdet.data.source import Source, distinct, numbered
from jaxdet.errors import UserError, first_few

INFO = "dataset_info.json"
MASKS = "objects/segmentation"  # As in the catalogue's `lvis`.


class _Split(msgspec.Struct, rename="camel"):
    name: str
    shard_lengths: list[int] = []


class _Info(msgspec.Struct, rename="camel"):
    name: str
    splits: list[_Split] = []
    file_format: str = "tfrecord"


def find(folder: Folder) -> list[Path]:
    """Hugging Face's `dataset_info.json` has no `features.json` beside it."""
    paths = [path for path in folder.ending(INFO) if path.with_name("features.json").exists()]
    return list(filter(is_finished, paths))


def is_finished(info: Path) -> bool:
    """TFDS prepares a set under a folder name that says otherwise, and then renames it."""
    return "incomplete" not in info.parent.name


def newest(paths: Sequence[Path]) -> Path:
    """Of the `dataset_info.json` files of one dataset's versions."""
    if len(homes := sorted({str(path.parent.parent) for path in paths})) > 1:
        raise UserError(f"There are several prepared datasets: {first_few(homes)}. Name one.")
    return max(paths, key=lambda path: [part.zfill(9) for part in path.parent.name.split(".")])


def read(paths: Sequence[Path], folder: Folder, options: ReadOptions) -> Source:
    path, oddities = newest(paths), Oddities()
    info = _read_info(path, options)
    index = functools.cache(functools.partial(_index, path, info, Spool()))
    splits = [split.name for split in info.splits]
    labels = Path(options.label_map or path.with_name("objects-label.labels.txt")).expanduser()
    if options.label_map or labels.exists():
        class_names = distinct(read_lines(labels, options), oddities)
    else:
        entries = (entry for split in splits for entry in entries_of(index(split)))
        class_names = numbered((label for entry in entries for label in entry.labels), options)
        oddities["classes known only by number"] = class_names

    def labels_of(entry: Entry) -> list[int]:
        if stray := [label for label in entry.labels if not 0 <= label < len(class_names)]:
            raise UserError(
                f"{path.parent}, {entry.name}: the class {stray[0]} is not in {labels}."
            )
        return entry.labels

    def dataset(split: str) -> Dataset:
        stored = as_dataset(index(split), labels_of, class_names, "image", MASKS)
        # TFDS shuffles as it writes.
        return stored.take(sorted(range(len(stored)), key=lambda i: stored.records[i].name))

    readers = {split: functools.partial(dataset, split) for split in splits}
    return Source(tuple(class_names), readers, oddities=oddities)


def _read_info(path: Path, options: ReadOptions) -> _Info:
    try:
        info = msgspec.json.decode(read_bytes(path, options), type=_Info, strict=False)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged: {error}. Prepare the dataset again.") from error
    if info.file_format not in ("tfrecord", "array_record"):
        raise UserError(
            f"{path}: it is {info.file_format}. Prepare it as array_record or tfrecord."
        )
    return info


def _index(path: Path, info: _Info, spool: Spool, split: str) -> Index:
    pattern = glob.escape(f"{info.name}-{split}.{info.file_format}") + "-*-of-*"
    shards = sorted(path.parent / name for name in glob.glob(pattern, root_dir=path.parent))
    require_all_shards(shards)
    is_array = info.file_format == "array_record"
    files = [ArrayRecordFile(p) if is_array else TFRecordFile(p, spool) for p in shards]
    index = index_of(files, _describe)
    [stated] = {sum(item.shard_lengths) for item in info.splits if item.name == split}
    if (count := sum(len(entries) for _, entries in index)) != stated:
        raise UserError(
            f"{path} says that '{split}' has {stated} examples, but its shards hold {count}.\n"
            "Copy or prepare the dataset again."
        )
    return index


def _describe(features: Features) -> Entry:
    if not all(key in features for key in ("image", "objects/bbox", "objects/label")):
        raise UserError(
            f"{features.place}: it lacks `image`, `objects/bbox` or `objects/label`.\n"
            "Only datasets with the features of TFDS's `voc` or `coco` can be read."
        )
    corners, labels = features.numbers("objects/bbox"), features.numbers("objects/label")
    if len(corners) != 4 * len(labels) or features.kind("objects/label") == "float_list":
        raise UserError(f"{features.place}: its boxes and labels do not go together.")
    column = functools.partial(features.per_object, count=len(labels))
    top, left, bottom, right = (map(float, corners[side::4]) for side in range(4))
    has_masks = features.kind(MASKS) == "bytes_list" and len(features.values(MASKS)) == len(labels)
    ids = features.numbers("image/id") if features.kind("image/id") == "int64_list" else []
    return Entry(
        name=features.text("image/filename"),
        id=ids[0] if ids else None,
        size=(0, 0),
        boxes=list(zip(left, top, right, bottom, strict=True)),
        labels=labels,
        texts=[],
        crowd=list(map(bool, column("objects/is_crowd"))),
        difficult=list(map(bool, column("objects/is_difficult"))),
        areas=list(map(float, column("objects/area"))),
        has_masks=has_masks,
    )
