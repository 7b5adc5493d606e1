"""Pascal VOC: an XML file per image, paired with it by stem, wherever the two lie.

Splits come from `ImageSets/Main/NAME.txt`, else from folders such as `train/` and `test/`; failing
both, everything is `train`.
"""

import collections
import functools
import math
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from jaxdet.data.dataset import Record, Source
from jaxdet.data.images import SUFFIXES, files_under
from jaxdet.data.layout import Index, read_lines
from jaxdet.data.records import Entry, Oddities, ReadOptions, make_records
from jaxdet.errors import UserError
from jaxdet.structs import Instances

_MASK_FOLDERS = {"SegmentationClass", "SegmentationObject", "SegmentationClassAug"}
_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}
_MAX_DEPTH = 100


class _Annotation(NamedTuple):
    size: tuple[int, int] | None
    names: list[str]
    boxes: list[list[float]]
    difficult: list[bool]


class _Item(NamedTuple):
    """An image of a split. Paths are relative to the root; None is a file that is absent."""

    name: str
    image: Path | None
    xml: Path | None


def read(root: Path, options: ReadOptions) -> Source:
    files = [p.relative_to(root) for p in files_under(root) if p.parent.name not in _MASK_FOLDERS]
    parsed = {path: _parse(root / path) for path in files if path.suffix.lower() == ".xml"}
    annotations = {path: annotation for path, annotation in parsed.items() if annotation}
    if not annotations:
        raise UserError(
            f"data.path: there is no Pascal VOC annotation under {root}.\n"
            "Give the folder that holds both the XML files and the images."
        )
    images, xmls = Index(p for p in files if p.suffix.lower() in SUFFIXES), Index(annotations)
    oddities = Oddities()
    splits = _listed_splits(root, files, xmls, images) or _folder_splits(xmls, images, oddities)
    items = [item for split in splits.values() for item in split]
    unused = images.keys.keys() - {item.image for item in items}
    oddities["images in no split, or with no XML file, left out"] = sorted(map(str, unused))
    oddities.report(str(root))
    class_names = tuple(
        sorted({name for item in items if item.xml for name in annotations[item.xml].names})
    )
    labels = {name: label for label, name in enumerate(class_names)}

    def entry(item: _Item) -> Entry:
        size, names, corners, difficult = annotations[item.xml] if item.xml else (None, [], [], [])
        boxes = np.reshape(corners, (-1, 4))
        # An `xmin` of 0 in a file that counts from 1 is the edge, not a box past it.
        boxes[:, :2] -= np.clip(boxes[:, :2], 0, options.pixel_origin)
        truth = Instances.of(boxes, [labels[n] for n in names], ignore=np.array(difficult, bool))
        name = item.image.as_posix() if item.image else item.name
        image, xml = (root / path if path else None for path in (item.image, item.xml))
        return Entry(name, image, xml, size, truth)

    def records(split: str) -> list[Record]:
        return make_records([*map(entry, splits[split])], f"{root}, split {split}", options)

    return Source(class_names, {split: functools.partial(records, split) for split in splits})


def _listed_splits(
    root: Path, files: list[Path], xmls: Index, images: Index
) -> dict[str, list[_Item]]:
    """Where several years lie side by side, `test` joins them and `VOC2007/test` is one's own."""
    splits: dict[str, list[_Item]] = collections.defaultdict(list)
    lists = [path for path in files if path.match("ImageSets/Main/*.txt")]
    lists = lists or [path for path in files if path.match("ImageSets/*.txt")]
    homes = {path: next(p for p in path.parents if p.name == "ImageSets").parent for path in lists}
    for path, home in homes.items():
        lines = read_lines(root / path)
        flagged = all(line.split()[1:] in (["1"], ["0"], ["-1"]) for line in lines)
        if not lines or (flagged and "_" in path.stem):
            continue  # Such as `dog_train.txt`: which images show one class.
        items = {}
        for line in lines:
            xml = xmls.listed(line, home)
            image = images.partner(xml, xmls) if xml else images.listed(line, home)
            items[xml or image or line] = _Item(line, image, xml)
        splits[path.stem] += items.values()
        if len(set(homes.values())) > 1:
            splits[(home / path.stem).as_posix()] = list(items.values())
    return dict(splits)


def _folder_splits(xmls: Index, images: Index, oddities: Oddities) -> dict[str, list[_Item]]:
    splits: dict[str | None, list[_Item]] = collections.defaultdict(list)
    for xml, key in xmls.keys.items():
        image = images.partner(xml, xmls)
        split = key.split() or (images.keys[image].split() if image else None)
        splits[split].append(_Item(xml.as_posix(), image, xml))
    if loose := splits.pop(None, []):
        if splits:
            oddities["annotations in no split's folder, taken as train"] = [i.name for i in loose]
        splits["train"] += loose
    return {str(split): items for split, items in splits.items()}


def _parse(path: Path) -> _Annotation | None:
    """None for an XML file of another kind."""
    if not (data := path.read_bytes().lstrip()):
        raise UserError(f"{path} is empty. Restore it, or remove it.")
    try:
        root = ElementTree.fromstring(data)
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
