"""Which format a path holds, and which files are the dataset's annotations."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jaxdet.data.files import Folder, full_path, is_image, names_in
from jaxdet.data.formats import FORMATS, tfds, tfrecord, yolo
from jaxdet.data.layout import TRAINING, VALIDATION, is_conventional, split_of
from jaxdet.data.options import ReadOptions
from jaxdet.errors import UserError

log = logging.getLogger(__name__)

SELF_CONTAINED = ("voc", "coco", "csv")  # Formats whose files hold the names of their classes.
_BY_FILE = ("coco", "csv", "tfrecord")  # Formats with a file for each split.


class Recognised(NamedTuple):
    format: str
    files: list[Path]
    aside: Sequence[Path] = ()  # In the same format, but no part of the splits.


def recognise(path: Path, folder: Folder, options: ReadOptions) -> Recognised:
    if options.files and not options.path:
        return Recognised("tfrecord", _listed(options.files))
    if not path.is_dir():
        return Recognised(*_named(path, options))
    name, files = _in_folder(folder, options)
    if name not in _BY_FILE:
        return Recognised(name, files)
    aside = _set_aside(files, folder)
    kept = [file for file in files if file not in aside]
    return Recognised(name, kept + _unrecognised_splits(files, folder), aside)


def _listed(pairs: Sequence[tuple[str, str]]) -> list[Path]:
    for split, name in pairs:
        if not tfrecord.shards(full_path(name)):
            raise UserError(f"data.files: there are no records at {name}, for the split {split}.")
    return list(dict.fromkeys(full_path(name) for _, name in pairs))


def _in_folder(folder: Folder, options: ReadOptions) -> tuple[str, list[Path]]:
    found = {name: files for name, form in FORMATS.items() if (files := form.module.find(folder))}
    if options.format in found:
        return options.format, found[options.format]
    if found and not options.format:
        first, *others = found
        if others:
            log.warning(
                "%s holds %s. Reading the %s; for another, say --config.data.format=%s.",
                folder.root,
                " and ".join(FORMATS[name].title for name in found),
                FORMATS[first].title,
                " or ".join(others),
            )
        return first, found[first]
    # Files with the right suffix were not recognised. Their reader can say why.
    for name in SELF_CONTAINED:
        if options.format in ("", name) and (files := folder.ending(*FORMATS[name].suffixes)):
            return name, files
    if options.format:
        others_found = f" It holds: {', '.join(found)}." if found else ""
        raise UserError(
            f"data.format is {options.format}, but there is no {FORMATS[options.format].title} "
            f"under {folder.root}.{others_found}\nChange data.format, or leave it empty."
        )
    raise UserError(
        f"data.path: there is no annotation under {folder.root}.\nGive the folder that holds both "
        f"the images and their labels, as {', '.join(form.title for form in FORMATS.values())}."
    )


def _set_aside(files: list[Path], folder: Folder) -> list[Path]:
    """Beside `annotations/` or `train/`, the files in `backup/` are not part of the splits."""
    said = {file: split_of(file, folder.root) for file in files}
    usual = [f for f in files if all(map(is_conventional, f.relative_to(folder.root).parts[:-1]))]
    covered = {None, *map(said.get, usual)}
    return [file for file in files if usual and file not in usual and said[file] in covered]


def _unrecognised_splits(files: list[Path], folder: Folder) -> list[Path]:
    """Beside a sound `train.csv`, a damaged `val.csv` is to be reported and not passed over."""

    def shape(path: Path) -> str:
        return re.sub(r"(?i)train(ing)?|val(id(ation)?)?", "*", folder.name_of(str(path)))

    shapes = set(map(shape, files))
    alike = folder.ending(*{file.suffix.lower() for file in files})
    return [path for path in alike if shape(path) in shapes and path not in files]


def _named(path: Path, options: ReadOptions) -> tuple[str, list[Path]]:
    """A file that is named, with the other splits' files if it is a training one."""
    name = next((n for n, form in FORMATS.items() if path.suffix.lower() in form.suffixes), None)
    if not (path.is_file() if name else tfrecord.shards(path)):
        raise UserError(f"data.path: {options.path} does not exist.")
    if name == "voc" or is_image(path.name):
        raise UserError(
            f"data.path: {options.path} is one image's file. Give the dataset's folder."
        )
    if path.name == tfds.INFO:
        return "tfds", [path]

    def is_there(other: Path) -> bool:
        # By the folder's own listing, since the file system may ignore case.
        if other.name in names_in(other.parent):
            return True
        return not name and not other.exists() and bool(tfrecord.shards(other))

    present = [] if is_project(path) else filter(is_there, _other_splits(path))
    return name or "tfrecord", list(dict.fromkeys([path, *present]))


def is_project(path: Path) -> bool:
    return path.suffix.lower() in yolo.PROJECTS


def _other_splits(path: Path) -> list[Path]:
    """Where they would be: `val.csv` for `train.csv`, and `valid/a.json` for `train/a.json`."""
    if split_of(path, path.parent) not in TRAINING:
        return []
    name = re.sub(r"-[\d?]{5}-of-\d{5}|@\d+", "-?????-of-?????", path.name)
    training = re.compile(r"(?i)train(ing|val)?")
    words = [
        case(word) for word in (*VALIDATION, "eval", "test") for case in (str.lower, str.title)
    ]
    others = [path.with_name(training.sub(word, name)) for word in words if training.search(name)]
    if path.parent.name.lower() in TRAINING:
        above = path.parent.parent
        for word in sorted(names_in(above).intersection(words)):
            others += [above / word / name, above / word / training.sub(word, name)]
    return others
