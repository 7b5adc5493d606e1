"""Parsing a COCO file into columns, in time and memory near its own size.

Polygons are most of a file. They are stepped over, and read from their place when asked for.
"""

import collections
import contextlib
import functools
import itertools
import mmap
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import hotcoco
import msgspec
import numpy as np

from jaxdet.data.dataset import OBJECT, Id
from jaxdet.data.files import MAX_DEPTH, opening, read_text, stamp
from jaxdet.data.formats.coco_outlines import as_mask, polygon_area
from jaxdet.data.images import Size
from jaxdet.data.masks import Mask
from jaxdet.data.options import ReadOptions
from jaxdet.errors import UserError

T = TypeVar("T")
Buffer = mmap.mmap | bytes

_CHUNK = 512
_Side = Annotated[float, msgspec.Meta(ge=0, le=2**31)]


class Category(msgspec.Struct):
    id: Id
    name: str
    supercategory: str | None = None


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


def resembles(path: Path) -> bool:
    """A file that is cut short counts, so that it is reported and not passed over."""
    if not opening(path).lstrip().startswith("{"):
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        wide = b"\0" in data[:4]  # UTF-16.

        def has(key: str) -> bool:
            return (
                data.find(f'"{key}"'.encode("utf-16-le")[:-1] if wide else f'"{key}"'.encode()) >= 0
            )

        whole = data[-256:].rstrip(b" \t\r\n\0").endswith(b"}")
        return has("images") and (has("annotations") or has("categories") or not whole)


def _open(path: Path, options: ReadOptions) -> Buffer:
    """As UTF-8. A plain file is mapped, not copied."""
    with path.open("rb") as file:
        if file.read(1) in (b"{", b" ", b"\n"):
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return read_text(path, options).encode()


def _release(data: Buffer) -> None:
    """Let the pages that have been read leave this process's memory."""
    if isinstance(data, mmap.mmap):
        data.madvise(mmap.MADV_DONTNEED)


@contextlib.contextmanager
def explained(path: Path, data: Buffer, place: str = "") -> Iterator[None]:
    try:
        yield
    except msgspec.ValidationError as error:
        cause = str(error).replace("- at `$.", "in `").replace("- at `$", "in `")
        raise UserError(
            f"{path}{place}: {cause}.\nMend it there, as a COCO file has it."
        ) from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if "utf-8" in str(error).lower():
            raise UserError(f"{path}{place} is not UTF-8. Save it as UTF-8.") from error
        if found := re.search(r" \(byte (\d+)\)", str(error)):
            before = np.frombuffer(data, np.uint8, min(int(found[1]), len(data)))
            place = f", line {1 + np.count_nonzero(before == 10)}"
        raise UserError(
            f"{path}{place} is not sound JSON: {error}.\nMend or restore it."
        ) from error
    except RecursionError as error:
        raise UserError(f"{path} nests its brackets more than {MAX_DEPTH} deep.") from error


def _decoded(
    path: Path, data: Buffer, key: str, items: Sequence[msgspec.Raw], kind: type[T], first: int = 0
) -> list[T]:
    decode, done = msgspec.json.Decoder(kind, strict=False).decode, list[T]()
    try:
        done.extend(map(decode, items))
    except (ValueError, RecursionError):
        with explained(path, data, f", {key}[{first + len(done)}]"):
            raise
    return done


def _refuse_depth(values: list[Any]) -> None:
    for _ in range(MAX_DEPTH):
        values = [msgspec.json.decode(v) if isinstance(v, msgspec.Raw) else v for v in values]
        inner = (
            v.values() if isinstance(v, dict) else v for v in values if type(v) in (dict, list)
        )
        values = [item for items in inner for item in items]
    if values:
        raise RecursionError


def as_id(written: Id | float) -> Id:
    """Spreadsheets write 7 as 7.0."""
    if isinstance(written, float):
        return int(written) if written.is_integer() else str(written)
    return written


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


def parse(path: Path, options: ReadOptions) -> Contents:
    data = _open(path, options)
    with explained(path, data):
        member = list[msgspec.Raw] | dict | str | float | bool | None
        top: Any = msgspec.json.decode(data, type=dict[str, member])
        _refuse_depth([value for key, value in top.items() if key not in ("images", "annotations")])
    _release(data)
    top["annotations"] = top.get("annotations") or []  # A test split may have none.
    for key in ("images", "categories", "annotations"):
        if not isinstance(top.get(key), list):
            raise UserError(f"{path} has no list of `{key}`, so it is not a COCO annotation file.")

    images = _decoded(path, data, "images", top.pop("images"), _Image)
    names = [i.file_name or "/".join((i.coco_url or "").split("/")[-2:]) for i in images]
    if "" in names:
        raise UserError(f"{path}, images[{names.index('')}]: it has no `file_name`. Give one.")
    sizes = [(round(image.height or 0), round(image.width or 0)) for image in images]
    ids = [as_id(image.id) for image in images]
    categories = _categories(path, data, top["categories"])
    objects, spans, odd = _objects(path, data, top.pop("annotations"), ids, sizes, categories)
    used = np.flatnonzero(np.bincount(objects["label"])).tolist()
    table = objects.take(np.argsort(objects["image"], kind="stable")).tobytes()
    return Contents(names, sizes, ids, categories, used, table, spans.tobytes(), odd)


def _objects(
    path: Path,
    data: Buffer,
    raws: list[msgspec.Raw],
    ids: list[Id],
    sizes: list[Size],
    categories: list[Category],
) -> tuple[np.ndarray, np.ndarray, dict[str, list[int]]]:
    """In the file's order, with their spans and oddities. A chunk at a time stays in the cache."""
    objects, spans = np.zeros(len(raws), OBJECT), np.zeros((len(raws), 2), np.int64)
    image_ids, category_ids, unusual = list[Any](), list[Any](), list[int]()
    decode = msgspec.json.Decoder(_Plain, strict=False).decode

    def in_full(number: int) -> _Annotation:
        return _decoded(path, data, "annotations", [raws[number]], _Annotation, number)[0]

    def skimmed(number: int) -> _Plain:
        try:
            return decode(raws[number])
        except (ValueError, RecursionError):
            unusual.append(number)
            item = in_full(number)
            crowd, ignore = bool(item.iscrowd), bool(item.ignore)
            return _Plain(item.image_id, item.category_id, (0, 0, 0, 0), 0, crowd, ignore)

    for first in range(0, len(raws), _CHUNK):
        chunk, rows = slice(first, first + _CHUNK), objects[first : first + _CHUNK]
        items = map(msgspec.structs.astuple, map(skimmed, range(len(raws))[chunk]))
        images, labels, boxes, areas, crowds, ignored, polygons = zip(*items, strict=True)
        image_ids += images
        category_ids += labels
        rows["box"] = np.fromiter(itertools.chain(*boxes), float).reshape(-1, 4)
        rows["area"], rows["crowd"], rows["difficult"] = areas, crowds, ignored
        rows["mask"] = np.where([*map(bool, polygons)], range(len(raws))[chunk], -1)
        spans[chunk] = _spans(data, raws[chunk])
        if first % (64 * _CHUNK) == 0:
            _release(data)
    objects["image"] = _look_up(path, "image_id", image_ids, ids)
    objects["label"] = _look_up(path, "category_id", category_ids, [c.id for c in categories])

    odd = collections.defaultdict[str, list[int]](list)
    unmeasured = np.flatnonzero((objects["mask"] >= 0) & (objects["area"] == 0)).tolist()
    for number in sorted(unusual + unmeasured):
        row, item = objects[number], in_full(number)
        for kind in _complete(item, sizes[row["image"]], f"{path}, annotations[{number}]"):
            odd[kind].append(int(row["image"]))
        row["box"], row["area"] = item.bbox, item.area or 0
        row["mask"] = number if item.segmentation else -1
    with np.errstate(over="ignore", invalid="ignore"):  # Refused later, as in any format.
        objects["box"][:, 2:] += objects["box"][:, :2]
    _release(data)
    return objects, spans, dict(odd)


def _categories(path: Path, data: Buffer, items: list[msgspec.Raw]) -> list[Category]:
    """In the order of their ids."""

    class Written(msgspec.Struct):
        id: int | float | str
        name: str | int
        supercategory: Any = None

    categories = [
        Category(
            as_id(item.id), str(item.name).strip() or str(item.id), str(item.supercategory).strip()
        )
        for item in _decoded(path, data, "categories", items, Written)
    ]
    return sorted(categories, key=lambda category: (len(str(category.id)), str(category.id)))


def _spans(data: Buffer, raws: Sequence[msgspec.Raw]) -> np.ndarray:
    """Where consecutive objects of a list lie. A `Raw` is a view of the decoded buffer."""
    end = np.frombuffer(raws[0], np.uint8).ctypes.data - np.frombuffer(data, np.uint8).ctypes.data
    lengths, find = list(map(len, raws)), data.find
    ends = np.array([end := find(b"{", end) + length for length in lengths])
    return np.column_stack([ends - lengths, ends])


def _complete(item: _Annotation, size: Size, place: str) -> list[str]:
    """Check its mask in full, and take from that a box or an area that it lacks."""
    try:
        mask, thin = as_mask(item.segmentation, size)
        oddities = ["polygons dropped for having under three points"] * thin
    except ValueError:
        mask, oddities = None, ["masks dropped as damaged, or as not of their image's size"]
    if isinstance(mask, dict):
        item.bbox = item.bbox or tuple(hotcoco.mask.toBbox(mask))
        item.area = item.area or float(hotcoco.mask.area(mask))
    elif isinstance(mask, list):
        points = np.concatenate(mask)
        item.bbox = item.bbox or (*points.min(0), *np.ptp(points, axis=0))
        item.area = item.area or sum(map(polygon_area, mask))
    else:
        item.segmentation = None
    if not item.bbox or len(item.bbox) != 4:
        raise UserError(f"{place}: it needs a `bbox` of four numbers: x, y, width and height.")
    return oddities


class Masks:
    """Reads masks from their places in the file."""

    def __init__(self, path: Path, spans: bytes, options: ReadOptions) -> None:
        self._path, self._options, self._stamp = path, options, stamp(path)
        self._spans = np.frombuffer(spans, np.int64).reshape(-1, 2)

    @functools.cached_property
    def _data(self) -> Buffer:
        return _open(self._path, self._options)

    def __call__(self, numbers: Sequence[int], size: Size) -> Iterator[Mask | None]:
        if stamp(self._path) != self._stamp:
            raise UserError(f"{self._path} has changed since it was opened. Run this again.")
        for number in numbers:
            start, end = self._spans[number]
            try:
                outline = msgspec.json.decode(
                    self._data[start:end], type=_Annotation, strict=False
                ).segmentation
                mask, _ = as_mask(outline, size)
            except ValueError as error:
                place = f"{self._path}, annotations[{number}]"
                raise UserError(f"{place}: its mask is damaged: {error}.") from error
            yield mask
