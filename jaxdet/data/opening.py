"""From a path to a source: reading it in its format, and checking each split as it is read."""

import collections
import dataclasses
import logging
import os
import re
import unicodedata
from pathlib import Path

from jaxdet.data import shapes
from jaxdet.data.dataset import Dataset, Oddities
from jaxdet.data.files import Folder, full_path
from jaxdet.data.formats import FORMATS, tfds_catalogue
from jaxdet.data.layout import split_of
from jaxdet.data.options import ReadOptions
from jaxdet.data.recognising import SELF_CONTAINED, is_project, recognise
from jaxdet.data.soundness import Scrutiny, make_sound
from jaxdet.data.source import Source, collector_paused
from jaxdet.errors import UserError

log = logging.getLogger(__name__)

TFDS_PREFIX = "tfds:"


def absolute(path: str) -> str:
    """The same dataset or file, from any working directory."""
    is_file = path and not path.startswith(TFDS_PREFIX)
    return str(full_path(path)) if is_file else path


def open_one(options: ReadOptions, scrutiny: Scrutiny) -> Source:
    listed = () if options.path else options.files
    is_generated = not (options.path or listed)
    options = ReadOptions() if is_generated else options
    path = _path(options)
    if options.label_map and not os.path.isfile(absolute(options.label_map)):
        raise UserError(f"data.label_map: {options.label_map} is not a file.")
    folder = Folder(path if path.is_dir() else path.parent)
    name, files, aside = recognise(path, folder, options)
    form = FORMATS[name]
    if options.label_map and name in SELF_CONTAINED:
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
        named=named if named in source.splits and not (listed or is_project(path)) else "",
        about="the generated set" if is_generated else f"{form.title} in {path}",
    )


def _path(options: ReadOptions) -> Path:
    """The dataset's folder or file, prepared first if it is TFDS's or the generated set."""
    if options.path.startswith(TFDS_PREFIX):
        return tfds_catalogue.prepared(options.path.removeprefix(TFDS_PREFIX))
    if options.path or options.files:
        return full_path(options.path or options.files[0][1])
    return shapes.prepared()


def _near_namesakes(class_names: tuple[str, ...]) -> dict[str, list[str]]:
    spellings = collections.defaultdict(list)
    for name in class_names:
        plain = unicodedata.normalize("NFKC", name).casefold()
        spellings[re.sub(r"[\s\0_.-]", "", plain)].append(repr(name))
    alike = [" and ".join(names) for names in spellings.values() if len(names) > 1]
    return {"classes kept apart that differ only in case or spacing": alike}
