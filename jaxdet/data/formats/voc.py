"""Pascal VOC: an XML file per image, paired with it by stem, wherever the two lie.

Splits come from `ImageSets/Main/NAME.txt`, else from folders such as `train/` and `test/`; failing
both, everything is `train`.
"""

import collections
import functools
import math
import os
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import webencodings

from jaxdet.data.dataset import Record, Source
from jaxdet.data.images import SUFFIXES, files_under
from jaxdet.data.records import Entry, Oddities, ReadOptions, make_records
from jaxdet.errors import UserError
from jaxdet.structs import Instances

_SPLIT_FOLDERS = {"train", "training", "trainval", "val", "valid", "validation", "test", "testing"}
_MASK_FOLDERS = {"SegmentationClass", "SegmentationObject", "SegmentationClassAug"}
_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}
_MAX_DEPTH = 100

ByStem = dict[str, list[Path]]


class _Annotation(NamedTuple):
    size: tuple[int, int] | None
    names: list[str]
    boxes: list[list[float]]
    difficult: list[bool]


class _Item(NamedTuple):
    """An image of a split. `home` is the folder that its files are looked for nearest to."""

    stem: str
    home: Path
    xml: Path | None


def read(root: Path, options: ReadOptions) -> Source:
    files = [path for path in files_under(root) if path.parent.name not in _MASK_FOLDERS]
    images = _by_stem([path for path in files if path.suffix.lower() in SUFFIXES])
    parsed = {path: _parse(path) for path in files if path.suffix.lower() == ".xml"}
    annotations = {path: annotation for path, annotation in parsed.items() if annotation}
    if not annotations:
        raise UserError(
            f"data.path: there is no Pascal VOC annotation under {root}.\n"
            "Give the folder that holds both the XML files and the images."
        )
    xmls = _by_stem(list(annotations))
    splits = _listed_splits(root, files, xmls) or _folder_splits(root, xmls, images)
    used = {item.xml for items in splits.values() for item in items if item.xml}
    class_names = tuple(sorted({name for xml in used for name in annotations[xml].names}))
    labels = {name: label for label, name in enumerate(class_names)}

    oddities = Oddities()
    listed = {item.stem for items in splits.values() for item in items}
    oddities["images in no split, or with no XML file, left out"] = sorted(images.keys() - listed)
    oddities.report(str(root))

    def entry(item: _Item) -> Entry:
        image = _nearest(images.get(item.stem, []), item.home)
        size, names, corners, difficult = annotations[item.xml] if item.xml else (None, [], [], [])
        boxes = np.reshape(corners, (-1, 4))
        # An `xmin` of 0 in a file that counts from 1 is the edge, not a box past it.
        boxes[:, :2] -= np.clip(boxes[:, :2], 0, options.pixel_origin)
        truth = Instances.of(
            boxes, [labels[name] for name in names], ignore=np.array(difficult, bool)
        )
        name = image.relative_to(root).as_posix() if image else item.stem
        return Entry(name, image, item.xml, size, truth)

    def records(split: str) -> list[Record]:
        return make_records(
            [entry(item) for item in splits[split]], f"{root}, split {split}", options
        )

    return Source(class_names, {split: functools.partial(records, split) for split in splits})


def _by_stem(paths: Sequence[Path]) -> ByStem:
    groups = collections.defaultdict(list)
    for path in paths:
        stem = Path(path.stem)  # Some tools name the annotation of `a.jpg` `a.jpg.xml`.
        doubled = path.suffix.lower() == ".xml" and stem.suffix.lower() in SUFFIXES
        groups[stem.stem if doubled else path.stem].append(path)
    return dict(groups)


def _nearest(paths: Sequence[Path], home: Path) -> Path | None:
    """Of files with one stem, the one whose folders have the most in common with `home`."""
    if len(paths) < 2:
        return paths[0] if paths else None

    def kinship(path: Path) -> tuple[int, int, bool]:
        shared = len(os.path.commonpath([path.parent, home]))
        return (
            shared,
            len(set(path.parent.parts) & set(home.parts)),
            path.parent.name == "JPEGImages",
        )

    *_, second, first = sorted(paths, key=kinship)
    if kinship(first) == kinship(second):
        raise UserError(
            f"{second} and {first} have one stem, so either could be meant. Remove one."
        )
    return first


def _listed_splits(root: Path, files: Sequence[Path], xmls: ByStem) -> dict[str, list[_Item]]:
    """Where several years lie side by side, `test` joins them and `VOC2007/test` is one's own."""
    splits: dict[str, list[_Item]] = collections.defaultdict(list)
    lists = [path for path in files if path.match("ImageSets/Main/*.txt")] or [
        path for path in files if path.match("ImageSets/*.txt")
    ]
    homes = {path: next(p for p in path.parents if p.name == "ImageSets").parent for path in lists}
    for path, home in homes.items():
        lines = _lines(path)
        if all(line.split()[1:] in (["1"], ["0"], ["-1"]) for line in lines) and (
            "_" in path.stem or not lines
        ):
            continue  # Such as `dog_train.txt`: which images show one class.
        items = []
        for stem in dict.fromkeys(map(_stem, lines)):
            xml = _nearest([xml for xml in xmls.get(stem, []) if xml.is_relative_to(home)], home)
            items.append(_Item(stem, xml.parent if xml else home, xml))
        splits[path.stem] += items
        if len(set(homes.values())) > 1:
            splits[(home.relative_to(root) / path.stem).as_posix()] = items
    return dict(splits)


def _folder_splits(root: Path, xmls: ByStem, images: ByStem) -> dict[str, list[_Item]]:
    splits = collections.defaultdict(list)
    for stem, paths in xmls.items():
        for xml in paths:
            image = _nearest(images.get(stem, []), xml.parent) or xml
            folders = [*xml.relative_to(root).parent.parts, *image.relative_to(root).parent.parts]
            split = next(
                (name.lower() for name in folders if name.lower() in _SPLIT_FOLDERS), "train"
            )
            splits[split].append(_Item(stem, xml.parent, xml))
    return dict(splits)


def _lines(path: Path) -> list[str]:
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        raise UserError(
            f"{path} is not UTF-8 (at byte {error.start}). Save it as UTF-8."
        ) from error
    return [line.strip() for line in text.splitlines() if line.strip()]


def _stem(line: str) -> str:
    """A list may give stems, file names, or paths of any machine."""
    path = PureWindowsPath(line)
    return path.stem if path.suffix.lower() in (*SUFFIXES, ".xml") else path.name


def _parse(path: Path) -> _Annotation | None:
    """None for an XML file of another kind."""
    try:
        root = ElementTree.fromstring(path.read_bytes().lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(
            f"{path} is not sound XML: {error}.\nMend it there, and save it as UTF-8."
        ) from error
    if root.tag != "annotation":
        return None
    level = [root]
    for _ in range(_MAX_DEPTH):
        level = [child for element in level for child in element]
    if level:
        raise UserError(f"{path} nests its tags more than {_MAX_DEPTH} deep.")

    def number(element: ElementTree.Element, tag: str, place: str, default: str = "") -> float:
        text = element.findtext(tag, "").strip() or default
        try:
            if math.isfinite(value := float(text)):
                return value
        except ValueError:
            pass
        raise UserError(f"{path}, {place}: <{tag}> is '{text}'. Give a number, such as 12 or 12.5.")

    height, width = (
        round(number(root, f"size/{side}", "size", "0")) for side in ("height", "width")
    )
    annotation = _Annotation((height, width) if height and width else None, [], [], [])
    for n, element in enumerate(root.iterfind("object"), 1):  # Not its `part` boxes.
        if not (name := element.findtext("name", "").strip()):
            raise UserError(f"{path}, object {n}: it has no <name>. Give its class.")
        if (flag := element.findtext("difficult", "").strip().lower()) not in _FLAGS:
            raise UserError(f"{path}, object {n}: <difficult> is '{flag}'. Give 0 or 1.")
        corners = ("xmin", "ymin", "xmax", "ymax")
        annotation.names.append(name)
        annotation.boxes.append(
            [number(element, f"bndbox/{tag}", f"object {n}") for tag in corners]
        )
        annotation.difficult.append(_FLAGS[flag])
    return annotation
