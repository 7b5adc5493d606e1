"""What a YOLO dataset says of itself: Ultralytics' `data.yaml`, or Darknet's `.data` file."""

import itertools
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from jaxdet.data.dataset import Oddities
from jaxdet.data.files import MAX_DEPTH, Folder, read_lines, read_text
from jaxdet.data.layout import TRAINING, split_of
from jaxdet.data.options import ReadOptions
from jaxdet.errors import UserError

_NOT_SPLITS = ("path", "names", "nc", "download", "kpt_shape")


class Project(NamedTuple):
    splits: dict[str, list[Path]]  # Lists of images, and folders of them.
    names: list[str] | None  # None: it gives none.
    keypoints: bool = False  # Whether the numbers after a box are keypoints, not a polygon.


def read_project(path: Path, folder: Folder, options: ReadOptions, oddities: Oddities) -> Project:
    is_darknet = path.suffix.lower() == ".data"
    fields = _darknet(path, options) if is_darknet else _yaml(path, options)
    start = fields.get("path") if isinstance(fields.get("path"), str) else ""

    def resolve(written: str) -> Path | None:
        return _resolve(written, path, str(start), folder)

    splits = {}
    for key, value in fields.items():
        entries = [e for e in (value if isinstance(value, list) else [value]) if _is_text(e)]
        is_split = split_of(Path(key), Path()) or (entries and entries[0] == f"images/{key}")
        if not entries or not is_split or key in _NOT_SPLITS:
            continue
        places = {entry: resolve(entry) for entry in entries}
        absent = [entry for entry, place in places.items() if place is None]
        if absent and key in TRAINING:
            raise UserError(f"{path}: `{key}` is {absent[0]}, which is not there. Mend the path.")
        oddities["splits left out, as their images are not there"] += [key] * bool(absent)
        if not absent:
            splits[key] = [place for place in places.values() if place]
    if not splits:
        raise UserError(f"{path} names no images that are there. Give their place as `train`.")

    names = fields.get("names")
    if isinstance(names, str) and names:
        if (file := resolve(names)) is None and not options.label_map:
            raise UserError(f"{path}: `names` is {names}, which is not there. Mend the path.")
        names = read_lines(file, options) if file else None
    elif isinstance(names, dict):
        numbered = {int(key): name for key, name in names.items() if key.isdecimal()}
        if sorted(numbered) != list(range(len(names))):
            raise UserError(f"{path}: the keys of `names` must count from 0, with no gap.")
        names = [numbered[label] for label in range(len(names))]
    if names and not all(isinstance(name, str) and name.strip() for name in names):
        raise UserError(f"{path}: `names` must be a list or a map of class names.")
    key = "classes" if is_darknet else "nc"
    if names and fields.get(key) and fields[key] != str(len(names)) and not options.label_map:
        raise UserError(f"{path}: `{key}` is {fields[key]}, but there are {len(names)} names.")
    return Project(
        splits, [name.strip() for name in names] if names else None, "kpt_shape" in fields
    )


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


def _resolve(written: str, project: Path, start: str, folder: Folder) -> Path | None:
    """As written, from here or a folder above; else by as much of its end as is found here."""
    home = project.parent
    written, start = (os.path.expanduser(text.replace("\\", "/")) for text in (written, start))
    parts = [part for part in written.split("/") if part not in ("", ".", "..")]
    tails = [Path(*parts[first:]) for first in range(len(parts))]
    # The copy beside the file comes first: `path` often names where the dataset used to be, and
    # Roboflow writes `../train/images` for a folder that lies right here.
    tries = [] if os.path.isabs(written) else [home / tail for tail in tails[:1]]
    tries += [base / written for base in (home / start, home, home.parent, folder.root)]
    tries += [base / tail for tail in tails for base in (home, folder.root)]
    for path in tries:
        if os.path.exists(path):
            return Path(os.path.abspath(path))
    namesakes = [path for path in folder.documents if parts[-1:] == [path.name]]
    return namesakes[0] if len(namesakes) == 1 else None
