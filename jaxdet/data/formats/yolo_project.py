"""What a YOLO dataset says of itself: Ultralytics' `data.yaml`, or Darknet's `.data` file."""

import collections
import glob
import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from jaxdet.data.dataset import Oddities
from jaxdet.data.files import MAX_DEPTH, Folder, opening, read_lines, read_text
from jaxdet.data.layout import TRAINING, split_of
from jaxdet.data.options import ReadOptions
from jaxdet.errors import UserError

SUFFIXES = (".yaml", ".yml", ".data")


class Project(NamedTuple):
    splits: dict[str, list[Path]]  # Lists of images, and folders of them.
    names: list[str] | None  # None: it gives none.
    keypoints: bool = False  # Whether the numbers after a box are keypoints, not a polygon.


def has_keys(path: Path, *patterns: str) -> bool:
    """A quick look, for telling a dataset's file from other YAML, which may not even parse."""
    text = opening(path, 2**22)
    return all(re.search(rf"(?mi)^[^\w\n]*({pattern})[\"' \t]*[:=]", text) for pattern in patterns)


def read_project(path: Path, folder: Folder, options: ReadOptions, oddities: Oddities) -> Project:
    fields = _fields(path, options)
    names = None if options.label_map else _names(path, fields, folder, options)
    return Project(_splits(path, fields, folder, oddities), names, "kpt_shape" in fields)


def read_names(path: Path, folder: Folder, options: ReadOptions) -> list[str]:
    """From a list, or from a project's file."""
    if path.suffix.lower() not in SUFFIXES:
        return read_lines(path, options)
    return _names(path, _fields(path, options), folder, options) or []


def _fields(path: Path, options: ReadOptions) -> dict[str, Any]:
    return _darknet(path, options) if path.suffix.lower() == ".data" else _yaml(path, options)


def _splits(
    path: Path, fields: dict[str, Any], folder: Folder, oddities: Oddities
) -> dict[str, list[Path]]:
    written = {}
    for key, value in fields.items():
        entries = [e for e in (value if isinstance(value, list) else [value]) if _is_text(e)]
        # CVAT calls its one split `default`. Darknet's `eval` is a kind of result file.
        is_split = split_of(Path(key), Path()) or key == "default" or entries == [f"images/{key}"]
        if entries and is_split and key != "eval":
            written[key.lower()] = entries
    start = fields["path"] if _is_text(fields.get("path")) else ""
    places = _places(path, start, [e for entries in written.values() for e in entries], folder)
    splits = {}
    for key, entries in written.items():
        if not (absent := [entry for entry in entries if places[entry] is None]):
            splits[key] = list(filter(None, map(places.get, entries)))
        elif key in TRAINING:
            raise UserError(f"{path}: `{key}` is {absent[0]}, which is not there. Mend the path.")
        else:
            oddities["splits left out, as their images are not there"].append(f"{key}: {absent[0]}")
    if not splits:
        raise UserError(f"{path} names no images that are there. Give their place as `train`.")
    return splits


def _places(path: Path, start: str, entries: list[str], folder: Folder) -> dict[str, Path | None]:
    """Where each entry's images are. None: nowhere."""
    exact = {e: _as_written(e, path, start) for e in entries}
    places = {entry: place or _by_ending(entry, path, folder) for entry, place in exact.items()}
    uses = collections.Counter(places.values())
    # A guess that two entries share is wrong for one of them.
    places = {e: place if exact[e] or uses[place] == 1 else None for e, place in places.items()}

    for entry, place in places.items():
        if place in path.parent.parents:
            raise UserError(
                f"{path}: {entry} holds the whole project. Name the folder of the images."
            )
    return places


def _names(
    path: Path, fields: dict[str, Any], folder: Folder, options: ReadOptions
) -> list[str] | None:
    if not (names := fields.get("names")):
        return None
    if isinstance(names, str):
        if not (file := _as_written(names, path, "") or _by_ending(names, path, folder)):
            raise UserError(f"{path}: `names` is {names}, which is not there. Mend the path.")
        names = read_lines(file, options)
    elif isinstance(names, dict):
        if set(names) != set(map(str, range(len(names)))):
            raise UserError(f"{path}: the keys of `names` must count from 0, with no gap.")
        names = [names[str(label)] for label in range(len(names))]
    if not all(isinstance(name, str) and name.strip() for name in names):
        raise UserError(f"{path}: `names` must be a list or a map of class names.")
    key = "classes" if path.suffix.lower() == ".data" else "nc"
    if fields.get(key) and fields[key] != str(len(names)):
        raise UserError(f"{path}: `{key}` is {fields[key]}, but there are {len(names)} names.")
    return [name.strip() for name in names]


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and value not in ("", "null", "~", "None")


def _darknet(path: Path, options: ReadOptions) -> dict[str, Any]:
    lines = [line for line in read_lines(path, options) if line[0] not in "#;"]
    pairs = [re.sub(r"\s+#.*", "", line).partition("=") for line in lines]
    return {key.strip(): value.strip() for key, _, value in reversed(pairs)}  # The first wins.


def _yaml(path: Path, options: ReadOptions) -> dict[str, Any]:
    """All text, so that classes called `no` or `010` keep their names. Nothing in it is run."""
    text = read_text(path, options)
    try:
        steps = (
            isinstance(event, yaml.CollectionStartEvent)
            - isinstance(event, yaml.CollectionEndEvent)
            for event in yaml.parse(text, yaml.BaseLoader)
        )
        if any(depth > MAX_DEPTH for depth in itertools.accumulate(steps)):
            raise UserError(f"{path} nests more than {MAX_DEPTH} deep.")
        fields = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise UserError(f"{path} is not sound YAML: {cause}") from error
    if not isinstance(fields, dict):
        raise UserError(f"{path} is not a YOLO dataset's file. It needs `train` and `names`.")
    return fields


def _slashed(written: str) -> str:
    return os.path.expanduser(written.replace("\\", "/"))


def _first_there(paths: Iterable[Path]) -> Path | None:
    return next((Path(os.path.abspath(path)) for path in paths if os.path.exists(path)), None)


def _as_written(written: str, project: Path, start: str) -> Path | None:
    """From `path`, from the project's file, or from the folder above, where Darknet is run."""
    home, written = project.parent, _slashed(written)
    tries = [home / _slashed(start) / written] if start else []
    # Roboflow writes `../train/images` for a folder that lies right beside its file.
    tries.append(home / written.removeprefix("../"))
    return _first_there([*tries, home / written, home.parent / written])


def _by_ending(written: str, project: Path, folder: Folder) -> Path | None:
    """A path of another machine, by as much of its end as is here and still says its split."""
    parts = [part for part in _slashed(written).split("/") if part not in ("", ".", "..")]
    tails = [Path(*parts[first:]) for first in range(len(parts))]
    split = split_of(Path(*parts[-2:]), Path())
    tails = [tail for tail in tails if not split or split_of(tail, Path()) == split]
    namesakes = [
        path for path in folder.documents if tails and path.match(glob.escape(str(tails[-1])))
    ]
    tries = [base / tail for tail in tails for base in (project.parent, folder.root)]
    return _first_there(tries + namesakes if len(namesakes) == 1 else tries)
