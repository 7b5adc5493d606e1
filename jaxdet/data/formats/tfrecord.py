"""TFRecords with the TF Object Detection API's keys.

A set of shards goes by the name that they share: `train.record` for `train.record-00000-of-00010`.
"""

import dataclasses
import functools
import glob
import re
from collections.abc import Sequence
from pathlib import Path

from jaxdet.data.dataset import Dataset, Oddities
from jaxdet.data.files import Folder, full_path
from jaxdet.data.formats.examples import (
    SHARD,
    Entry,
    Index,
    as_dataset,
    entries_of,
    index_of,
    require_all_shards,
)
from jaxdet.data.formats.features import Features
from jaxdet.data.formats.file_splits import by_file
from jaxdet.data.formats.label_map import LabelMap
from jaxdet.data.formats.record_files import Spool, TFRecordFile
from jaxdet.data.formats.tfds import INFO
from jaxdet.data.formats.tfrecord_classes import NO_ID, label_map_for, learnt_names
from jaxdet.data.layout import training_first
from jaxdet.data.options import ReadOptions
from jaxdet.data.source import Source
from jaxdet.errors import UserError

# A checkpoint has shards too: `model.ckpt.data-00000-of-00001`.
_RECORD = re.compile(
    r"(?i).*\.(tf)?rec(ords?)?(\.gz)?|.*(?<!\.data)-\d{5}-of-\d{5}(\.(tfrecords?|gz))*"
)
_IMAGE, _OBJECT, _MASKS = "image/encoded", "image/object/", "image/object/mask"


def find(folder: Folder) -> list[Path]:
    paths = [path for path in folder.documents if _RECORD.fullmatch(path.name)]
    prepared = {path.parent for path in folder.documents if path.name == INFO}
    paths = [path for path in paths if path.parent not in prepared]
    return list(
        dict.fromkeys(path.with_name(SHARD.sub("-?????-of-?????", path.name)) for path in paths)
    )


def shards(path: Path) -> list[Path]:
    """The files that a name, a pattern or `NAME@COUNT` stands for."""
    if path.is_file():
        return [path]
    if counted := re.fullmatch(r"(.*)@(\d{1,5})(\..*)?", path.name):
        patterns = [f"{glob.escape(counted[1])}-?????-of-{int(counted[2]):05}{counted[3] or ''}"]
    else:
        patterns = [path.name, f"{glob.escape(path.name)}-?????-of-?????"]
    for pattern in patterns:
        if found := sorted(glob.glob(str(Path(glob.escape(str(path.parent)), pattern)))):
            paths = [Path(name) for name in found]
            if "-?????-" in pattern or "*" in pattern:  # A narrower pattern means a part.
                require_all_shards(paths)
            return paths
    return []


def read(paths: Sequence[Path], folder: Folder, options: ReadOptions) -> Source:
    spool, oddities, readers, class_names = Spool(), Oddities(), {}, dict[str, None]()
    for path in training_first(paths, folder.root):
        index = index_of([TFRecordFile(shard, spool) for shard in shards(path)], _describe)
        label_map = label_map_for(path, index, folder, options, oddities)
        names = label_map.names if label_map else learnt_names(index, oddities)
        class_names |= dict.fromkeys(names.values())
        readers[path] = functools.partial(_dataset, index, names, label_map)
    if options.path or not options.files:
        return by_file(readers, tuple(class_names), folder.root, oddities)

    def joined(split: str) -> Dataset:
        parts = [readers[full_path(path)]() for name, path in options.files if name == split]
        return Dataset.joined(parts, tuple(class_names))

    splits = {split: functools.partial(joined, split) for split, _ in options.files}
    return Source(tuple(class_names), splits, oddities=oddities)


def _describe(features: Features) -> Entry:
    features.image(_IMAGE)  # Refuses one that is absent, or is text.
    corners = [features.numbers(f"{_OBJECT}bbox/{key}") for key in ("xmin", "ymin", "xmax", "ymax")]
    count = len(corners[0])
    if any(len(values) != count for values in corners):
        raise UserError(f"{features.place}: the four lists of {_OBJECT}bbox differ in length.")

    def column(key: str, default: float = 0) -> list[float]:
        return features.per_object(_OBJECT + key, count, default)

    def whole(value: float, key: str) -> int:
        if not float(value).is_integer() or not NO_ID <= value < 2**31:
            raise UserError(f"{features.place}: {key} holds {value}. Write a whole number there.")
        return int(value)

    texts = features.texts(f"{_OBJECT}class/text")
    if count and not any(texts) and not features.values(f"{_OBJECT}class/label"):
        raise UserError(f"{features.place} has no {_OBJECT}class/label, nor class/text. Write one.")
    if features.kind(_MASKS) == "bytes_list":
        features.column(_MASKS, features.values(_MASKS), count, b"")
    height, width = (
        whole(next(iter(features.numbers(key)), 0), key) for key in ("image/height", "image/width")
    )
    name, source_id = features.text("image/filename"), features.text("image/source_id")
    weights = column("weight", 1)
    return Entry(
        name=name.replace("\\", "/").rpartition("/")[2] or source_id,
        id=int(source_id) if re.fullmatch(r"[0-9]{1,18}", source_id) else source_id or None,
        size=(height, width),
        boxes=list(zip(*(map(float, side) for side in corners), strict=True)),
        labels=[whole(label, f"{_OBJECT}class/label") for label in column("class/label", NO_ID)],
        texts=features.column(f"{_OBJECT}class/text", texts, count, ""),
        crowd=[any(flags) for flags in zip(column("is_crowd"), column("group_of"), strict=True)],
        difficult=[bool(d) or w == 0 for d, w in zip(column("difficult"), weights, strict=True)],
        areas=[float(area) if 1 <= area < 1e12 else 0.0 for area in column("area")],
        has_masks=bool(features.values(_MASKS)),
        weighted=any(weight not in (0, 1) for weight in weights),
    )


def _dataset(index: Index, names: dict[int, str], label_map: LabelMap | None) -> Dataset:
    labels = {id: label for label, id in enumerate(names)}
    ids = {name: id for id, name in names.items()}
    by_text = {text: min(found) for text, found in label_map.ids.items()} if label_map else ids

    def labels_of(entry: Entry) -> list[int]:
        pairs = zip(entry.labels, entry.texts, strict=True)
        return [labels[by_text[text] if id == NO_ID and text else id] for id, text in pairs]

    dataset = as_dataset(index, labels_of, [*names.values()], _IMAGE, _MASKS)
    pairs = zip(dataset.records, entries_of(index), strict=True)
    weighted = [record.name for record, entry in pairs if entry.weighted]
    oddities = Oddities({"images whose objects have weights, which are not used": weighted})
    class_ids = {name: id for name, id in ids.items() if id > NO_ID}
    return dataclasses.replace(dataset, class_ids=class_ids, oddities=oddities)
