"""Parsing a COCO file into columns, in time and memory near its own size.

Polygons are most of a file. They are stepped over, and read from their place when asked for.
"""

import collections
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from jaxdet.data.dataset import OBJECT, Id
from jaxdet.data.formats.coco_json import JsonFile, as_id
from jaxdet.data.formats.coco_masks import as_mask, box_and_area
from jaxdet.data.images import Size
from jaxdet.data.options import ReadOptions
from jaxdet.errors import UserError

_CHUNK = 512  # Annotations. So many stay in the processor's cache.
_Side = Annotated[float, msgspec.Meta(ge=0, le=2**31)]


class Category(msgspec.Struct):
    id: Id
    name: str
    supercategory: str


class Contents(msgspec.Struct):
    """What is kept of a file."""

    names: list[str]
    sizes: list[Size]
    ids: list[Id]
    categories: list[Category]
    used: list[int]  # The places in `categories` that some object has as its label.
    objects: bytes  # Of `OBJECT`. An object's `mask` is its annotation's number.
    spans: bytes  # int64 `[annotations, 2]`: where each starts and ends in the file.
    odd: dict[str, list[int]]  # Images, by kind of oddity.

    def used_names(self) -> list[str]:
        return [self.categories[place].name for place in self.used]


class _WrittenCategory(msgspec.Struct):
    id: int | float | str
    name: str | int
    supercategory: Any = None


class _Image(msgspec.Struct, gc=False):
    id: int | float | str
    file_name: str | None = None
    coco_url: str | None = None  # All that LVIS gives.
    height: _Side | None = None
    width: _Side | None = None


class _Triangle(msgspec.Struct, array_like=True, gc=False):
    """Enough of a polygon to tell that it has three points. The parser skips the rest."""

    x1: float
    y1: float
    x2: float
    y2: float
    x3: float
    y3: float


class _Plain(msgspec.Struct, gc=False):
    """An annotation as most are. Only the others have their masks parsed in full."""

    image_id: int | float | str
    category_id: int | float | str
    bbox: tuple[float, float, float, float]
    area: float = 0.0
    iscrowd: bool = False
    ignore: bool = False
    segmentation: tuple[_Triangle, ...] = ()


class _Annotation(msgspec.Struct):
    image_id: int | float | str
    category_id: int | float | str
    bbox: tuple[float, ...] | None = None
    area: float | None = None
    iscrowd: bool | None = False
    ignore: bool | None = False
    segmentation: Any = None


def parse(path: Path, options: ReadOptions) -> Contents:
    file = JsonFile.open(path, options)
    top = file.members(unchecked=("images", "annotations"))
    top["annotations"] = top.get("annotations") or []  # A test split may have none.
    for key in ("images", "categories", "annotations"):
        if not isinstance(top.get(key), list):
            raise UserError(f"{path} has no list of `{key}`, so it is not a COCO annotation file.")

    images = file.decoded("images", top.pop("images"), _Image)
    names = [i.file_name or "/".join((i.coco_url or "").split("/")[-2:]) for i in images]
    if "" in names:
        raise UserError(f"{path}, images[{names.index('')}]: it has no `file_name`. Give one.")
    sizes = [(round(image.height or 0), round(image.width or 0)) for image in images]
    ids = [as_id(image.id) for image in images]
    categories = _categories(file, top["categories"])
    objects, spans, odd = _objects(file, top.pop("annotations"), ids, sizes, categories)
    used = np.flatnonzero(np.bincount(objects["label"])).tolist()
    table = objects.take(np.argsort(objects["image"], kind="stable")).tobytes()
    return Contents(names, sizes, ids, categories, used, table, spans.tobytes(), odd)


def _categories(file: JsonFile, raws: list[msgspec.Raw]) -> list[Category]:
    """In the order of their ids."""
    categories = []
    for item in file.decoded("categories", raws, _WrittenCategory):
        name = str(item.name).strip() or str(item.id)
        parent = "" if item.supercategory is None else str(item.supercategory).strip()
        categories.append(Category(as_id(item.id), name, parent))
    return sorted(categories, key=lambda category: (len(str(category.id)), str(category.id)))


def _objects(
    file: JsonFile,
    raws: list[msgspec.Raw],
    ids: list[Id],
    sizes: list[Size],
    categories: list[Category],
) -> tuple[np.ndarray, np.ndarray, dict[str, list[int]]]:
    """In the file's order, with their spans and oddities."""
    objects, spans, unusual = _skimmed(file, raws, ids, [c.id for c in categories])
    unmeasured = np.flatnonzero((objects["mask"] >= 0) & (objects["area"] == 0)).tolist()
    odd = collections.defaultdict[str, list[int]](list)
    for number in sorted(unusual + unmeasured):
        row, item = objects[number], _in_full(file, raws, number)
        for kind in _complete(item, sizes[row["image"]], f"{file.path}, annotations[{number}]"):
            odd[kind].append(int(row["image"]))
        row["box"], row["area"] = item.bbox, item.area or 0
        row["mask"] = number if item.segmentation else -1
    with np.errstate(over="ignore", invalid="ignore"):  # Refused later, as in any format.
        objects["box"][:, 2:] += objects["box"][:, :2]
    file.release()
    return objects, spans, dict(odd)


def _skimmed(
    file: JsonFile, raws: list[msgspec.Raw], image_ids: list[Id], category_ids: list[Id]
) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """The objects, their spans, and the numbers of those that are not plain and have no box yet."""
    objects, spans = np.zeros(len(raws), OBJECT), np.zeros((len(raws), 2), np.int64)
    their_images, their_categories, unusual = list[Any](), list[Any](), list[int]()
    decode = msgspec.json.Decoder(_Plain, strict=False).decode

    def plain(number: int) -> _Plain:
        try:
            return decode(raws[number])
        except (ValueError, RecursionError):
            unusual.append(number)
            item = _in_full(file, raws, number)
            crowd, ignore = bool(item.iscrowd), bool(item.ignore)
            return _Plain(item.image_id, item.category_id, (0, 0, 0, 0), 0, crowd, ignore)

    for first in range(0, len(raws), _CHUNK):
        chunk = slice(first, first + _CHUNK)
        rows, numbers = objects[chunk], range(len(raws))[chunk]
        items = map(msgspec.structs.astuple, map(plain, numbers))
        images, categories, boxes, areas, crowds, ignored, polygons = zip(*items, strict=True)
        their_images += images
        their_categories += categories
        rows["box"] = np.fromiter(itertools.chain(*boxes), float).reshape(-1, 4)
        rows["area"], rows["crowd"], rows["difficult"] = areas, crowds, ignored
        rows["mask"] = np.where([*map(bool, polygons)], numbers, -1)
        spans[chunk] = file.spans(raws[chunk])
        if first % (64 * _CHUNK) == 0:
            file.release()
    objects["image"] = _look_up(file.path, "image_id", their_images, image_ids)
    objects["label"] = _look_up(file.path, "category_id", their_categories, category_ids)
    return objects, spans, unusual


def _in_full(file: JsonFile, raws: list[msgspec.Raw], number: int) -> _Annotation:
    return file.decoded("annotations", [raws[number]], _Annotation, number)[0]


def _look_up(path: Path, key: str, wanted: list[Id | float], ids: Sequence[Id]) -> np.ndarray:
    """The place in `ids` of each annotation's `key`. Writers mix `7` and `"7"`."""
    places: dict[Id | float, int] = {id: place for place, id in enumerate(ids)}
    if len(places) < len(ids):
        [(id, _)] = collections.Counter(ids).most_common(1)
        raise UserError(f"{path}: the {key} {id!r} is listed twice. Give each entry its own id.")
    found = np.fromiter(map(places.get, wanted, itertools.repeat(-1)), np.int32, len(wanted))
    as_text = {str(id): place for place, id in enumerate(ids)} if (found < 0).any() else {}
    for row in np.flatnonzero(found < 0).tolist():
        if (place := as_text.get(str(wanted[row]))) is None:
            raise UserError(
                f"{path}, annotations[{row}]: its `{key}` is {wanted[row]!r}, which the file does "
                "not list. Add or mend it."
            )
        found[row] = place
    return found


def _complete(item: _Annotation, size: Size, place: str) -> list[str]:
    """Check its mask in full, and take from that a box or an area that it lacks."""
    try:
        mask, thin = as_mask(item.segmentation, size)
        oddities = ["polygons dropped for having under three points"] * thin
    except ValueError:
        mask, oddities = None, ["masks dropped as damaged, or as not of their image's size"]
    if mask is None:
        item.segmentation = None
    elif not (item.bbox and item.area):
        box, area = box_and_area(mask)
        item.bbox, item.area = item.bbox or box, item.area or area
    if not item.bbox or len(item.bbox) != 4:
        raise UserError(f"{place}: it needs a `bbox` of four numbers: x, y, width and height.")
    return oddities
