"""From what a reader found to sound records: the checks that all file formats share."""

import collections
import dataclasses
import functools
import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pydantic

from jaxdet.data.dataset import Record
from jaxdet.data.images import Header, UnreadableImageError, check_image, read_image
from jaxdet.errors import UserError, first_few
from jaxdet.structs import Instances

log = logging.getLogger(__name__)


@pydantic.with_config(extra="forbid")
@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The fields of `config.data` that bear on reading files."""

    skip_missing: bool = False
    pixel_origin: Literal[0, 1] = 0
    exif_rotation: bool = True
    max_boxes: int = 100_000


class Entry(NamedTuple):
    """An image as its annotation describes it."""

    name: str
    image: Path | None  # None: no such file was found.
    annotation: Path | None  # None: there is none, so the image is background.
    size: tuple[int, int] | None  # Height and width, if they are stated.
    truth: Instances


class Oddities(collections.defaultdict[str, list[str]]):
    """Things that do not stop a run, by kind, each with the name of its image."""

    def __init__(self) -> None:
        super().__init__(list)

    def report(self, where: str) -> None:
        for kind, names in self.items():
            if names:
                log.warning(
                    "%s: %s: %d (%s)",
                    where,
                    kind,
                    len(names),
                    first_few(list(dict.fromkeys(names)), 3),
                )


def make_records(entries: Sequence[Entry], where: str, options: ReadOptions) -> list[Record]:
    """Check every image and box of a split, so that no fault waits until the middle of a run."""
    _refuse_wrong_units(entries, options)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        headers = list(pool.map(_inspect, entries))
    faults = [header for header in headers if isinstance(header, str)]
    if faults and not options.skip_missing:
        raise UserError(
            f"{where}: {len(faults)} of {len(entries)} images are missing or unreadable.\n  "
            + "\n  ".join(faults[:5])
            + "\nRestore them, or go on without them with --config.data.skip_missing=True."
        )
    records, oddities = [], Oddities()
    for entry, header in zip(entries, headers, strict=True):
        if isinstance(header, str):
            oddities["images skipped as missing or unreadable"].append(entry.name)
            continue
        if entry.annotation is None:
            oddities["images without an annotation, taken as background"].append(entry.name)
        rotate = _rotates(entry, header, options, oddities)
        size = header.displayed if rotate else header.stored
        assert entry.image is not None
        read = functools.partial(read_image, entry.image, rotate)
        truth = _sound_boxes(entry, size, oddities)
        records.append(Record(entry.name, size, truth, read, header.digest))
    oddities.report(where)
    return records


def _inspect(entry: Entry) -> Header | str:
    """The image's header, or what is wrong with it."""
    if entry.image is None:
        return f"There is no image for {entry.annotation or entry.name}."
    try:
        return check_image(entry.image)
    except UnreadableImageError as error:
        return str(error)


def _refuse_wrong_units(entries: Sequence[Entry], options: ReadOptions) -> None:
    labelled = [entry for entry in entries if len(entry.truth.boxes)]
    for entry in labelled:
        if len(entry.truth.boxes) > options.max_boxes:
            raise UserError(
                f"{entry.annotation} has {len(entry.truth.boxes)} boxes. "
                f"If that is right, raise data.max_boxes from {options.max_boxes}."
            )
    if not labelled:
        return
    inverted = [(e.truth.boxes[:, 2:] < e.truth.boxes[:, :2]).any(1).sum() for e in labelled]
    total = sum(len(entry.truth.boxes) for entry in labelled)
    if sum(inverted) > max(1, total / 10):
        raise UserError(
            f"{labelled[np.argmax(inverted)].annotation}: {sum(inverted)} of {total} boxes in this "
            "split end before they start.\nAre they x, y, width and height? Give both corners."
        )
    for entry in labelled:
        if entry.truth.boxes.max() <= 1 and (entry.truth.boxes % 1).any():
            raise UserError(
                f"{entry.annotation}: no coordinate is above 1.\n"
                "Are they shares of the image's size? Give them in pixels."
            )


def _rotates(entry: Entry, header: Header, options: ReadOptions, oddities: Oddities) -> bool:
    """Whether the boxes were drawn on the image as displayed, after its EXIF rotation."""
    if entry.size not in (None, header.stored, header.displayed):
        assert entry.size is not None
        raise UserError(
            f"{entry.annotation} says that its image is {entry.size[1]}x{entry.size[0]}, but "
            f"{entry.image} is {header.displayed[1]}x{header.displayed[0]}.\n"
            "Was it resized after labelling? Restore the image, or scale the annotation."
        )
    if entry.size and header.stored != header.displayed:
        return entry.size == header.displayed
    if header.rotated:
        frame = "displayed" if options.exif_rotation else "stored"
        oddities[f"images with an EXIF rotation, taken as {frame} (data.exif_rotation)"].append(
            entry.name
        )
    return options.exif_rotation


def _sound_boxes(entry: Entry, size: tuple[int, int], oddities: Oddities) -> Instances:
    truth = entry.truth
    boxes = truth.boxes.clip(0, np.array(size[::-1] * 2, np.float32))
    solid = (boxes[:, 2:] > boxes[:, :2]).all(1)
    first = np.zeros_like(solid)
    rows = np.column_stack([truth.boxes, truth.labels])
    first[np.unique(rows, axis=0, return_index=True)[1]] = True
    for kind, chosen in {
        "boxes clipped to their image": solid & (boxes != truth.boxes).any(1),
        "boxes dropped for having no area": ~solid,
        "boxes dropped as repeats": solid & ~first,
    }.items():
        oddities[kind] += [entry.name] * chosen.sum()
    return truth.replace(boxes=boxes).take(solid & first)
