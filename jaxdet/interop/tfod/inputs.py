"""The input readers: where their records and label maps are."""

import filecmp
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from ml_collections import ConfigDict

from jaxdet.config_files import Overrides
from jaxdet.data.formats import tfrecord
from jaxdet.data.splits import HOLDOUT, SAMPLE
from jaxdet.interop.tfod.pipeline import Fields

Need = Literal["train", "eval", "label_map", "checkpoint"]


class Paths:
    """Looks from the working directory, and then from the config's folder."""

    def __init__(self, config: Path) -> None:
        self.folder, self.absent = config.parent, list[tuple[Need, str]]()

    def locate(self, text: str, exists: Callable[[Path], object]) -> str | None:
        path = Path(os.path.expanduser(text.replace("\\", "/")))
        places = () if "://" in text else (path, self.folder / path)
        return next((os.fspath(place) for place in places if exists(place)), None)

    def find(
        self, need: Need, owner: Fields, field: str, text: str, exists: Callable[[Path], object]
    ) -> str:
        """The text as it stands, if it leads nowhere."""
        if found := self.locate(text, exists):
            return found
        cause = f"which is neither under the working directory nor under {self.folder.absolute()}"
        if "PATH_TO_BE_CONFIGURED" in text:
            cause = "a placeholder that was never filled in"
        elif "://" in text:
            cause = "and only local files are read"
        elif re.search(r"[\x00-\x1f]", text):
            cause = "where a backslash was read as an escape; use forward slashes"
        elif os.path.isabs(text):
            cause = "which does not exist"
        self.absent.append((need, str(owner.error(field, f"is {text!r}, {cause}."))))
        return text


def _split_names(readers: tuple[Fields, ...]) -> list[str]:
    """Their own names, made safe for a folder, and distinct."""
    names = list[str]()
    for reader in readers:
        name = re.sub(r"[^\w-]", "_", reader.name) or "val"
        while name in (*names, "train", HOLDOUT, SAMPLE):
            name += f"_{len(names)}"
        names.append(name)
    return names


def _records(paths: Paths, need: Need, reader: Fields) -> list[str]:
    _, source = reader.choice("tf_record_input_reader", default="tf_record_input_reader")
    if not source.input_path:
        paths.absent.append((need, str(source.error("input_path", "is not set."))))
    return [
        paths.find(need, source, f"input_path[{i}]", text, tfrecord.shards)
        for i, text in enumerate(source.input_path)
    ]


def read_names(config: ConfigDict, root: Fields, paths: Paths, overrides: Overrides) -> None:
    """It names the classes of a checkpoint, and those of the records unless others are given."""
    readers = [r for r in (root.train_input_reader, *root.eval_input_reader) if r.label_map_path]
    found = [paths.locate(reader.label_map_path, Path.is_file) for reader in readers]
    first = next(filter(None, found), "")
    for reader, path in zip(readers, found, strict=True):
        if "data.label_map" in overrides:
            reader.ignore("data.label_map takes its place", "label_map_path")
        elif first and not (path and filecmp.cmp(path, first, shallow=False)):
            reader.ignore(f"{first} serves all splits", "label_map_path")
        elif not first and {"data.path", "data.files"} & set(overrides):
            reader.ignore("an override names the data", "label_map_path")
    config.init.names = overrides.get("data.label_map", first)
    if "data.path" not in overrides:
        config.data.label_map = first
    if readers and not (first or {"data.path", "data.files", "data.label_map"} & set(overrides)):
        field, text = "label_map_path", readers[0].label_map_path
        config.data.label_map = paths.find("label_map", readers[0], field, text, Path.is_file)


def read_records(config: ConfigDict, root: Fields, paths: Paths, overrides: Overrides) -> None:
    trained, scored = root.train_input_reader, root.eval_input_reader
    trained.ignore("the split is called train", "name")
    for reader in scored:
        reader.ignore("scoring takes each image once", "num_epochs")
        config.eval.stride = max(scored[0].sample_1_of_n_examples, 1)
        if max(reader.sample_1_of_n_examples, 1) != config.eval.stride:
            raise reader.refuse("sample_1_of_n_examples", "All readers need the same number.")
    if "data.path" in overrides or "data.files" in overrides:
        for reader in (trained, *scored):
            reader.ignore("an override names the data", *reader.names("tf_record|external|name"))
        return
    config.data.eval_splits = names = tuple(_split_names(scored))
    config.data.files = tuple(("train", path) for path in _records(paths, "train", trained))
    for name, reader in zip(names, scored, strict=True):
        config.data.files += tuple((name, path) for path in _records(paths, "eval", reader))
