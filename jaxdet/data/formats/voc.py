"""Pascal VOC: an XML file per image, paired with it by stem, wherever the two lie.

Splits come from `ImageSets/Main/NAME.txt`, else from folders such as `train/` and `test/`; failing
both, everything is `train`.
"""

import collections
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from jaxdet.data.dataset import Dataset, Object, Oddities, Record
from jaxdet.data.files import (
    MAX_DEPTH,
    Folder,
    ImageFile,
    finite_number,
    opening,
    read_bytes,
    read_lines,
)
from jaxdet.data.formats.voc_files import Files
from jaxdet.data.locating import image_folder
from jaxdet.data.options import ReadOptions
from jaxdet.data.source import Reader, Source
from jaxdet.errors import UserError

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_MASK_FOLDERS = {"SegmentationClass", "SegmentationObject", "SegmentationClassAug"}
_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


class _Object(NamedTuple):
    class_name: str
    box: list[float]
    difficult: bool


class _Annotation(NamedTuple):
    size: tuple[int, int]
    objects: list[_Object]


class _Item(NamedTuple):
    """An image of a split. Paths are relative to the root; None is a file that is absent."""

    name: str
    image: Path | None
    xml: Path | None


_Splits = dict[str, list[_Item]]


def find(folder: Folder) -> list[Path]:
    xmls = folder.ending(".xml")
    return xmls if any(re.search(r"<annotation[\s>]", opening(path)) for path in xmls) else []


def read(paths: Sequence[Path], folder: Folder, options: ReadOptions) -> Source:
    root = folder.root
    parsed = {path.relative_to(root): _parse(path, options) for path in paths}
    annotations = {path: annotation for path, annotation in parsed.items() if annotation}
    if not annotations:
        raise UserError(
            f"data.path: there is no Pascal VOC annotation under {root}.\n"
            "Give the folder that holds both the XML files and the images."
        )
    gallery = image_folder(folder, options)
    pictures = (Path(gallery.name_of(path)) for path in gallery.images())
    images = Files(path for path in pictures if path.parent.name not in _MASK_FOLDERS)
    xmls, oddities = Files(annotations), Oddities()
    splits, years = _listed_splits(folder, xmls, images, options)
    splits = splits or _folder_splits(xmls, images, oddities)
    items = [item for split in splits.values() for item in split]
    unused = images.keys.keys() - {item.image for item in items}
    oddities["images in no split, or with no XML file, left out"] = sorted(map(str, unused))
    used = (annotations[item.xml] for item in items if item.xml)
    class_names = tuple(sorted({o.class_name for annotation in used for o in annotation.objects}))
    labels = {name: label for label, name in enumerate(class_names)}

    def dataset(items: list[_Item]) -> Dataset:
        records, objects = [], []
        for index, (name, image, xml) in enumerate(items):
            size, found = annotations[xml] if xml else _Annotation((0, 0), [])
            file = ImageFile(gallery.root / image) if image else None
            name = image.as_posix() if image else name
            records.append(Record(name, file, str(root / xml) if xml else "", size))
            objects += [
                Object(index, o.box, labels[o.class_name], difficult=o.difficult) for o in found
            ]
        return Dataset.of(records, objects, class_names)

    def readers(group: _Splits) -> dict[str, Reader]:
        return {name: functools.partial(dataset, items) for name, items in group.items()}

    return Source(class_names, readers(splits), readers(years), oddities)


def _listed_splits(
    folder: Folder, xmls: Files, images: Files, options: ReadOptions
) -> tuple[_Splits, _Splits]:
    """Where several years lie side by side, `test` joins them and `VOC2007/test` is one's own."""
    splits: _Splits = collections.defaultdict(list)
    texts, years = [path.relative_to(folder.root) for path in folder.ending(".txt")], {}
    lists = [path for path in texts if path.match("ImageSets/Main/*.txt")]
    lists = lists or [path for path in texts if path.match("ImageSets/*.txt")]
    homes = {path: next(p for p in path.parents if p.name == "ImageSets").parent for path in lists}
    for path, home in homes.items():
        lines = read_lines(folder.root / path, options)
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
            years[(home / path.stem).as_posix()] = list(items.values())
    return dict(splits), years


def _folder_splits(xmls: Files, images: Files, oddities: Oddities) -> _Splits:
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


def _parse(path: Path, options: ReadOptions) -> _Annotation | None:
    """None for an XML file of another kind."""
    if not (data := read_bytes(path, options).lstrip()):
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
    for _ in range(MAX_DEPTH):
        level = [child for element in level for child in element]
    if level:
        raise UserError(f"{path} nests its tags more than {MAX_DEPTH} deep.")

    def number(element: ElementTree.Element, tag: str, place: str, default: str = "") -> float:
        text = element.findtext(tag, "").strip() or default
        if (value := finite_number(text)) is None:
            mend = "Give a number, such as 12 or 12.5."
            raise UserError(f"{path}, {place}: <{tag}> is '{text}'. {mend}")
        return value

    height, width = (number(root, f"size/{side}", "size", "0") for side in ("height", "width"))
    objects = []
    for n, element in enumerate(root.iterfind("object"), 1):  # Not its `part` boxes.
        if not (name := element.findtext("name", "").strip()):
            raise UserError(f"{path}, object {n}: it has no <name>. Give its class.")
        if (flag := element.findtext("difficult", "").strip().lower()) not in _FLAGS:
            raise UserError(f"{path}, object {n}: <difficult> is '{flag}'. Give 0 or 1.")
        box = [number(element, f"bndbox/{tag}", f"object {n}") for tag in _CORNERS]
        objects.append(_Object(name, box, _FLAGS[flag]))
    return _Annotation((round(height), round(width)), objects)
