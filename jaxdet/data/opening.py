"""From a path to a source: recognising its format, and checking each split as it is read."""

import collections
import dataclasses
import logging
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from jaxdet.data import shapes
from jaxdet.data.dataset import Dataset, Oddities
from jaxdet.data.files import Folder, is_image, names_in
from jaxdet.data.formats import FORMATS, tfds, tfds_catalogue, tfrecord, yolo
from jaxdet.data.layout import TRAINING, VALIDATION, is_conventional, split_of
from jaxdet.data.options import ReadOptions
from jaxdet.data.soundness import Scrutiny, make_sound
from jaxdet.data.source import Source, collector_paused
from jaxdet.errors import UserError

log = logging.getLogger(__name__)

TFDS_PREFIX = "tfds:"
_BY_FILE = ("coco", "csv", "tfrecord")  # Formats with a file for each split.


def absolute(path: str) -> str:
    """The same dataset or file, from any working directory."""
    is_file = path and not path.startswith(TFDS_PREFIX)
    return os.path.abspath(os.path.expanduser(path)) if is_file else path


def open_one(options: ReadOptions, scrutiny: Scrutiny) -> Source:
    listed = () if options.path else options.files
    if listed:
        path = Path(absolute(listed[0][1]))
    elif not options.path:
        path, options = shapes.prepared(), ReadOptions()
    elif options.path.startswith(TFDS_PREFIX):
        path = tfds_catalogue.prepared(options.path.removeprefix(TFDS_PREFIX))
    else:
        path = Path(absolute(options.path))
    if options.label_map and not os.path.isfile(absolute(options.label_map)):
        raise UserError(f"data.label_map: {options.label_map} is not a file.")
    folder = Folder(path if path.is_dir() else path.parent)
    if listed:
        name, files = "tfrecord", _listed(listed)
    else:
        name, files = _in_folder(folder, options) if path.is_dir() else _named(path, options)
    form, aside = FORMATS[name], []
    if name in _BY_FILE and path.is_dir():
        aside = _set_aside(files, folder)
        files = [file for file in files if file not in aside] + _unrecognised_splits(files, folder)
    if options.label_map and name in ("voc", "coco", "csv"):
        log.warning("data.label_map is not used: %s names its own classes.", form.title)
    with collector_paused():
        source: Source = form.module.read(files, folder, options)
    if len(source.class_names) > options.max_classes:
        raise UserError(
            f"{path} has over {options.max_classes} classes. "
            "If that is right, raise data.max_classes."
        )
    oddities = Oddities(source.oddities, _near_namesakes(source.class_names))
    oddities["annotation files in other folders, left out"] = [
        folder.name_of(str(p)) for p in aside
    ]
    oddities.report(str(path))

    def checked(split: str, found: Dataset) -> Dataset:
        return make_sound(
            found,
            f"{dict(listed[::-1]).get(split, path)}, split {split}",
            options,
            relative=form.relative,
            pixel_origin=options.pixel_origin if form.pixel_origin else 0,
            scrutiny=scrutiny,
        )

    named = split_of(path, folder.root) or ("" if path.is_dir() else "train")
    return dataclasses.replace(
        source.map(checked, source.class_names),
        oddities=oddities,
        named=named if named in source.splits and not (listed or _is_project(path)) else "",
        about=f"{form.title} in {path}" if options.path or listed else "the generated set",
    )


def _listed(pairs: Sequence[tuple[str, str]]) -> list[Path]:
    for split, name in pairs:
        if not tfrecord.shards(Path(absolute(name))):
            raise UserError(f"data.files: there are no records at {name}, for the split {split}.")
    return list(dict.fromkeys(Path(absolute(name)) for _, name in pairs))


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
    for name in [options.format] if options.format else ["voc", "coco", "csv"]:
        if name in ("voc", "coco", "csv") and (files := folder.ending(*FORMATS[name].suffixes)):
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
    others = [] if _is_project(path) else _other_splits(path)
    # By the folder's own listing, since the file system may ignore case.
    present = [
        p
        for p in others
        if p.name in names_in(p.parent) or (not name and not p.exists() and tfrecord.shards(p))
    ]
    return name or "tfrecord", list(dict.fromkeys([path, *present]))


def _is_project(path: Path) -> bool:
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


def _near_namesakes(class_names: tuple[str, ...]) -> dict[str, list[str]]:
    spellings = collections.defaultdict(list)
    for name in class_names:
        plain = unicodedata.normalize("NFKC", name).casefold()
        spellings[re.sub(r"[\s\0_.-]", "", plain)].append(repr(name))
    alike = [" and ".join(names) for names in spellings.values() if len(names) > 1]
    return {"classes kept apart that differ only in case or spacing": alike}
