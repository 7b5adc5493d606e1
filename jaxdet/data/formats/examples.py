"""What TFRecords and TFDS sets share: from a shard's examples to an index, and on to a dataset."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np

from jaxdet.data import cache
from jaxdet.data.dataset import Dataset, Id, Object, Record
from jaxdet.data.formats.features import Features, StoredImage
from jaxdet.data.formats.record_files import Shard
from jaxdet.data.images import Size
from jaxdet.data.masks import from_png
from jaxdet.errors import UserError

SHARD = re.compile(r"-(\d{5})-of-(\d{5})")


class Entry(msgspec.Struct, array_like=True):
    """An example without its pixels. The lists have a value per object."""

    name: str
    id: Id | None
    size: Size
    boxes: list[tuple[float, float, float, float]]  # As shares of the size.
    labels: list[int]
    texts: list[str]
    crowd: list[bool]
    difficult: list[bool]
    areas: list[float]
    has_masks: bool
    weighted: bool = False
    position: int = 0


Index = list[tuple[Shard, list[Entry]]]


def index_of(shards: Iterable[Shard], describe: Callable[[Features], Entry]) -> Index:
    return [(shard, _entries(shard, describe)) for shard in shards]


def entries_of(index: Index) -> Iterator[Entry]:
    return (entry for _, entries in index for entry in entries)


def _entries(shard: Shard, describe: Callable[[Features], Entry]) -> list[Entry]:
    def scan() -> list[Entry]:
        return [
            msgspec.structs.replace(describe(Features(data, shard.path, number)), position=position)
            for number, (position, data) in enumerate(shard.scan())
        ]

    if shard.gzipped:  # Its positions are in a scratch file, which only a scan fills.
        return scan()
    return cache.remembered(shard.path, list[Entry], scan, describe.__module__)


def require_all_shards(paths: Sequence[Path]) -> None:
    present = set(paths)
    for first in {path.with_name(SHARD.sub(r"-00000-of-\2", path.name)) for path in paths}:
        count = int(found[2]) if (found := SHARD.search(first.name)) else 0
        for number in range(count):
            shard = first.with_name(SHARD.sub(rf"-{number:05}-of-\2", first.name))
            if shard not in present:
                raise UserError(f"The shard {shard} is missing. Restore it.")


def as_dataset(
    index: Index,
    labels_of: Callable[[Entry], Sequence[int]],
    class_names: Sequence[str],
    image_key: str,
    mask_key: str,
) -> Dataset:
    records, objects = list[Record](), []
    for shard, entries in index:
        for number, entry in enumerate(entries):
            columns = entry.boxes, labels_of(entry), entry.crowd, entry.difficult, entry.areas
            objects += [
                Object(len(records), *values, mask=row if entry.has_masks else -1)
                for row, values in enumerate(zip(*columns, strict=True))
            ]
            image = StoredImage(shard, entry.position, number, image_key)
            masks = functools.partial(_masks, image, mask_key, len(entry.boxes))
            name = entry.name or f"{shard.path.name}#{number}"
            records.append(Record(name, image, str(image), entry.size, entry.id, masks))
    return Dataset.of(records, objects, class_names)


def _masks(
    image: StoredImage, key: str, count: int, rows: Sequence[int], size: Size
) -> Iterator[np.ndarray]:
    """A PNG for each object, or one list of numbers for all."""
    features = image.features()
    values = features.values(key)
    if features.kind(key) == "bytes_list":
        masks = (from_png(values[row], size) for row in rows)
    else:
        fits = len(values) == count * size[0] * size[1]
        stack = (np.array(values).reshape(count, *size) > 0).view(np.uint8) if fits else None
        masks = (None if stack is None else stack[row] for row in rows)
    for mask in masks:
        if mask is None:
            raise UserError(
                f"{image}: a mask in {key} is damaged, or is not {size[1]}x{size[0]} pixels."
            )
        yield mask
