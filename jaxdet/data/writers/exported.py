"""What every writer needs: safe and distinct file names, and images that any tool reads alike."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import cv2
import numpy as np

from jaxdet.data.dataset import Dataset, Id, Record
from jaxdet.data.files import is_image

Splits = Mapping[str, Dataset]  # With the same classes.


def safe(name: str) -> str:
    """A name that came from a file may hold anything, `../` included."""
    name = re.sub(r'[\x00-\x1f<>:"/\\|?*\ud800-\udfff]|[^\S ]', "_", name).strip(". ")
    return name.encode()[:150].decode(errors="ignore").rstrip(". ") or "_"


class Stems:
    """Gives each image a stem of its own, even where the file system ignores case."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {"classes": 1, "labels": 1, "names": 1}  # YOLO's own files.

    def new(self, record: Record) -> str:
        name = record.name.rpartition("/")[2]
        stem = name.rpartition(".")[0] if is_image(name) else name
        if is_image(stem) or stem.lower().endswith(".xml"):  # Lists would take it for a file name.
            stem = stem.replace(".", "_")
        stem = base = safe(stem)
        while stem.casefold() in self._counts:
            self._counts[base.casefold()] += 1
            stem = f"{base}_{self._counts[base.casefold()]}"
        self._counts[stem.casefold()] = 1
        return stem


def encoded(record: Record) -> tuple[str, bytes]:
    """A suffix and a file. It is the original, unless tools would differ on how to show that."""
    assert record.file is not None
    suffix = record.seen and {"JPEG": ".jpg", "PNG": ".png"}.get(record.seen.header.kind)
    if suffix and record.seen and not record.seen.header.rotated and not record.seen.deep:
        return suffix, record.file.read()
    return ".png", cv2.imencode(".png", record.pixels()[..., ::-1])[1].tobytes()


def named_images(dataset: Dataset) -> Iterator[tuple[int, str, bytes]]:
    """Each image's index, file name and file."""
    stems = Stems()
    for index, record in enumerate(dataset.records):
        suffix, data = encoded(record)
        yield index, stems.new(record) + suffix, data


def put(path: Path, content: bytes | str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def class_names(splits: Splits) -> tuple[str, ...]:
    return next(iter(splits.values())).class_names


def class_ids(splits: Splits, least: int) -> list[int]:
    """The source's own ids, if they are whole numbers from `least`; else counted from 1."""
    first = next(iter(splits.values()))
    own: list[Id | None] = [first.class_ids.get(name) for name in first.class_names]
    ids = {id: None for id in own if isinstance(id, int) and least <= id < 2**31}
    return list(ids) if len(ids) == len(own) else list(range(1, 1 + len(own)))


def image_ids(dataset: Dataset) -> list[Id]:
    """The source's own, if each image has one; else counted from 1."""
    own = [record.id for record in dataset.records if record.id is not None]
    return own if len(set(own)) == len(dataset) else list(range(1, 1 + len(dataset)))


def relative_boxes(dataset: Dataset, index: int) -> np.ndarray:
    return dataset.rows(index)["box"] / np.tile(dataset.records[index].size[::-1], 2)
