"""The names of a TFRecord's classes: from the label map that fits it, or from its own texts."""

import collections
import re
from pathlib import Path

from jaxdet.data.dataset import Oddities
from jaxdet.data.files import Folder, opening, paths_in
from jaxdet.data.formats.examples import Index
from jaxdet.data.formats.label_map import LabelMap, read_label_map
from jaxdet.data.options import ReadOptions
from jaxdet.errors import UserError, first_few

NO_ID = -(2**31)  # Of an object that has only a class text.

_LABEL_MAP = re.compile(r"(?i).*\.pbtxt(\.txt)?|.*label.?map.*\.(txt|config|prototxt)")
# Where a project keeps its label map, beside the folder of its records.
_MAP_FOLDERS = ("annotations", "training", "config", "configs", "label_map", "label_maps", "data")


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
        if text and id != NO_ID and id not in label_map.ids[text]:
            return (
                f"{place}: '{text}' has the id {id}, but {label_map.path} gives it "
                f"{min(label_map.ids[text])}."
            )
    return ""


def label_map_for(
    path: Path, index: Index, folder: Folder, options: ReadOptions, oddities: Oddities
) -> LabelMap | None:
    """Of the nearest that there are, the one that agrees with the records."""
    if options.label_map:
        paths = [Path(options.label_map).expanduser()]
    elif not (paths := _nearest_maps(path, folder)):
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


def _nearest_maps(records: Path, folder: Folder) -> list[Path]:
    """Beside the records; else anywhere under the dataset; else in the project around it."""
    project = folder.root.parent
    homes = [project, *(project / name for name in _MAP_FOLDERS)]
    around = [path for home in homes for path in paths_in(home)]
    for paths in paths_in(records.parent), folder.documents, around:
        if maps := list(filter(_is_label_map, paths)):
            return maps
    return []


def _is_label_map(path: Path) -> bool:
    """TensorFlow writes its graphs as `.pbtxt` too."""
    is_named_so = bool(_LABEL_MAP.fullmatch(path.name)) and path.is_file()
    return is_named_so and not re.match(r"\s*node\b", opening(path))


def learnt_names(index: Index, oddities: Oddities) -> dict[int, str]:
    """Without a label map: names by id, from the records. A text with no id gets a negative one."""
    classes, names, ids = _classes(index), dict[int, str](), dict[str, int]()
    for (id, text), place in classes.items():
        if not text or id == NO_ID:
            continue
        if (names.setdefault(id, text), ids.setdefault(text, id)) != (text, id):
            before = f"'{names[id]}' has that id" if names[id] != text else f"it has {ids[text]}"
            raise UserError(
                f"{place}: '{text}' has the id {id}, but earlier {before}.\n"
                "Write the records again, with one id for each class."
            )
    unnamed = sorted({id for id, text in classes if not text} - set(names))
    oddities["classes known only by number, for want of a label map"] += map(str, unnamed)
    names = dict(sorted((names | {id: str(id) for id in unnamed}).items()))
    texts = sorted({text for _, text in classes if text} - set(ids))
    return names | {NO_ID - 1 - place: text for place, text in enumerate(texts)}
