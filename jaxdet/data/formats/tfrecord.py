"""TFRecords with the TF Object Detection API's keys, and their label maps.

A set of shards goes by the name that they share: `train.record` for `train.record-00000-of-00010`.
"""

import collections
import dataclasses
import functools
import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from jaxdet.data.dataset import Dataset, Oddities
from jaxdet.data.files import Folder, names_in, opening
from jaxdet.data.formats.examples import (
    SHARD,
    Entry,
    Index,
    as_dataset,
    index_of,
    require_all_shards,
)
from jaxdet.data.formats.features import Features
from jaxdet.data.formats.label_map import LabelMap, read_label_map
from jaxdet.data.formats.record_files import Spool, TFRecordFile
from jaxdet.data.layout import training_first
from jaxdet.data.options import ReadOptions
from jaxdet.data.source import Source, by_file
from jaxdet.errors import UserError, first_few

# A checkpoint has shards too: `model.ckpt.data-00000-of-00001`.
_RECORD = re.compile(
    r"(?i).*\.(tf)?rec(ords?)?(\.gz)?|.*(?<!\.data)-\d{5}-of-\d{5}(\.(tfrecords?|gz))*"
)
_LABEL_MAP = re.compile(r"(?i).*\.pbtxt(\.txt)?|.*label.?map.*\.(txt|config|prototxt)")
# Where a project keeps its label map, beside the folder of its records.
_MAP_FOLDERS = ("annotations", "training", "config", "configs", "label_map", "label_maps", "data")
_OBJECT, _MASKS = "image/object/", "image/object/mask"
_NO_ID = -(2**31)  # Of an object that has only a class text.


def find(folder: Folder) -> list[Path]:
    paths = [path for path in folder.documents if _RECORD.fullmatch(path.name)]
    prepared = {path.parent for path in folder.documents if path.name == "dataset_info.json"}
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
        files = [TFRecordFile(shard, spool) for shard in shards(path)]
        index: Index = [(file, index_of(file, _describe)) for file in files]
        label_map = _label_map(path, index, folder, options, oddities)
        names = label_map.names if label_map else _learnt_names(index, oddities)
        class_names |= dict.fromkeys(names.values())
        readers[path] = functools.partial(_dataset, index, names, label_map)
    if options.path or not options.files:
        return by_file(readers, tuple(class_names), folder.root, oddities)

    def joined(split: str) -> Dataset:
        own = (os.path.expanduser(path) for name, path in options.files if name == split)
        parts = [readers[Path(os.path.abspath(path))]() for path in own]
        return Dataset.joined(parts, tuple(class_names))

    splits = {split: functools.partial(joined, split) for split, _ in options.files}
    return Source(tuple(class_names), splits, oddities=oddities)


def _describe(features: Features) -> Entry:
    features.image("image/encoded")
    corners = [features.numbers(f"{_OBJECT}bbox/{key}") for key in ("xmin", "ymin", "xmax", "ymax")]
    count = len(corners[0])
    if any(len(values) != count for values in corners):
        raise UserError(f"{features.place}: the four lists of {_OBJECT}bbox differ in length.")

    def column(key: str, default: float = 0) -> list[float]:
        return features.column(_OBJECT + key, features.numbers(_OBJECT + key), count, default)

    def whole(value: float, key: str) -> int:
        if not float(value).is_integer() or not _NO_ID <= value < 2**31:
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
    name, source_id = (
        next(iter(features.texts(k)), "") for k in ("image/filename", "image/source_id")
    )
    weights = column("weight", 1)
    return Entry(
        name=name.replace("\\", "/").rpartition("/")[2] or source_id,
        id=int(source_id) if re.fullmatch(r"[0-9]{1,18}", source_id) else source_id or None,
        size=(height, width),
        boxes=[(*map(float, box),) for box in zip(*corners, strict=True)],  # type: ignore[misc]
        labels=[whole(label, f"{_OBJECT}class/label") for label in column("class/label", _NO_ID)],
        texts=features.column(f"{_OBJECT}class/text", texts, count, ""),
        crowd=[any(flags) for flags in zip(column("is_crowd"), column("group_of"), strict=True)],
        difficult=[bool(d) or w == 0 for d, w in zip(column("difficult"), weights, strict=True)],
        areas=[float(area) if 1 <= area < 1e12 else 0.0 for area in column("area")],
        has_masks=bool(features.values(_MASKS)),
        weighted=any(weight not in (0, 1) for weight in weights),
    )


def _classes(index: Index) -> dict[tuple[int, str], str]:
    """Each pair of an id and a text that occurs, with the first place where it does."""
    places: dict[tuple[int, str], str] = {}
    for shard, entries in index:
        for number, entry in enumerate(entries):
            for pair in zip(entry.labels, entry.texts, strict=True):
                if pair not in places:
                    places[pair] = f"{shard.path}, record {number}"
    return places


def _disagreement(label_map: LabelMap, classes: dict[tuple[int, str], str]) -> str:
    """The first thing in the records that the map does not bear out."""
    for (id, text), place in classes.items():
        if (text not in label_map.ids) if text else (id not in label_map.names):
            written = f"'{text}'" if text else f"with the id {id}"
            return f"{place}: the class {written} is not in {label_map.path}."
        if text and id != _NO_ID and id not in label_map.ids[text]:
            return (
                f"{place}: '{text}' has the id {id}, but {label_map.path} gives it "
                f"{min(label_map.ids[text])}."
            )
    return ""


def _label_map(
    path: Path, index: Index, folder: Folder, options: ReadOptions, oddities: Oddities
) -> LabelMap | None:
    """Of the nearest that there are, the one that agrees with the records."""
    if options.label_map:
        paths = [Path(options.label_map).expanduser()]
    else:
        above = folder.root.parent
        beside = [[place / name for name in sorted(names_in(place))] for place in
                  (path.parent, above, *(above / name for name in _MAP_FOLDERS))]  # fmt: skip
        rings = beside[0], folder.documents, [p for ring in beside[1:] for p in ring]
        candidates = ([p for p in ring if _is_label_map(p)] for ring in rings)
        if not (paths := next(filter(None, candidates), [])):
            return None
    classes, found = _classes(index), collections.defaultdict[Path, Oddities](Oddities)
    maps = [read_label_map(path, options, found[path]) for path in paths]
    agreeing = [label_map for label_map in maps if not _disagreement(label_map, classes)]
    if not agreeing:
        likeliest = max(maps, key=lambda m: sum(text in m.ids for _, text in classes))
        raise UserError(
            f"{_disagreement(likeliest, classes)}\n"
            "Mend the records or the label map, or name the right map in data.label_map."
        )
    if len({tuple(label_map.names.get(id) for id, _ in classes) for label_map in agreeing}) > 1:
        raise UserError(
            f"{path} fits several label maps: {first_few([str(m.path) for m in agreeing], 3)}.\n"
            "Name the right one in data.label_map."
        )
    chosen = min(agreeing, key=lambda label_map: len(label_map.names))
    oddities.update(found[chosen.path])
    return chosen


def _is_label_map(path: Path) -> bool:
    """TensorFlow writes its graphs as `.pbtxt` too."""
    is_named_so = bool(_LABEL_MAP.fullmatch(path.name)) and path.is_file()
    return is_named_so and not re.match(r"\s*node\b", opening(path))


def _learnt_names(index: Index, oddities: Oddities) -> dict[int, str]:
    """Without a label map: names by id, from the records. A text with no id gets a negative one."""
    classes, names, ids = _classes(index), dict[int, str](), dict[str, int]()
    for (id, text), place in classes.items():
        if (
            text
            and id != _NO_ID
            and (names.setdefault(id, text), ids.setdefault(text, id)) != (text, id)
        ):
            before = f"'{names[id]}' has that id" if names[id] != text else f"it has {ids[text]}"
            raise UserError(
                f"{place}: '{text}' has the id {id}, but earlier {before}.\n"
                "Write the records again, with one id for each class."
            )
    unnamed = sorted({id for id, text in classes if not text} - set(names))
    oddities["classes known only by number, for want of a label map"] += map(str, unnamed)
    names = dict(sorted((names | {id: str(id) for id in unnamed}).items()))
    texts = sorted({text for _, text in classes if text} - set(ids))
    return names | {_NO_ID - 1 - place: text for place, text in enumerate(texts)}


def _dataset(index: Index, names: dict[int, str], label_map: LabelMap | None) -> Dataset:
    labels = {id: label for label, id in enumerate(names)}
    ids = {name: id for id, name in names.items()}
    by_text = {text: min(found) for text, found in label_map.ids.items()} if label_map else ids

    def labels_of(entry: Entry) -> list[int]:
        pairs = zip(entry.labels, entry.texts, strict=True)
        return [labels[by_text[text] if id == _NO_ID and text else id] for id, text in pairs]

    dataset = as_dataset(index, labels_of, [*names.values()], "image/encoded", _MASKS)
    entries = (entry for _, entries in index for entry in entries)
    weighted = [r.name for r, entry in zip(dataset.records, entries, strict=True) if entry.weighted]
    oddities = Oddities({"images whose objects have weights, which are not used": weighted})
    class_ids = {name: id for name, id in ids.items() if id > _NO_ID}
    return dataclasses.replace(dataset, class_ids=class_ids, oddities=oddities)
