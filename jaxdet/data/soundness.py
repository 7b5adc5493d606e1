"""From what a reader found to a sound dataset: the checks that all formats share."""

import collections
import dataclasses
from typing import Literal

import numpy as np

from jaxdet.data.dataset import Dataset, Oddities, Record
from jaxdet.data.images import Inspection, inspect_images
from jaxdet.data.options import ReadOptions
from jaxdet.errors import UserError

Scrutiny = Literal["full", "light", "labels"]

SKIPPED = "images skipped as missing or unreadable"
SKIP_MEND = "Restore them, or go on without them with --config.data.skip_missing=True."
_FEW = 5000  # So many images are decoded in seconds.


def make_sound(
    found: Dataset,
    where: str,
    options: ReadOptions,
    *,
    relative: bool,
    pixel_origin: int,
    scrutiny: Scrutiny,
) -> Dataset:
    """Check every image and box of a split, so that no fault waits until the middle of a run.

    Args:
        relative: Whether the boxes are shares of their image's size.
        scrutiny: `light` leaves a large split's images undecoded where nothing depends on them,
            and `labels` does not even look for them.
    """
    if not len(found):
        raise UserError(f"{where} has no images.")
    oddities = Oddities(found.oddities)
    _refuse_wrong_boxes(found, options, relative)
    dataset, must_decode = found, options.skip_missing or not found.sizes.all()
    if must_decode or scrutiny != "labels":
        decode = must_decode or scrutiny == "full" or len(found) <= _FEW
        dataset = _with_sound_images(found, where, options, decode, oddities)
    objects = _sound_objects(dataset, relative, pixel_origin, oddities)
    oddities.report(where)
    return dataclasses.replace(dataset, objects=objects, oddities=oddities)


def _sound_objects(
    dataset: Dataset, relative: bool, pixel_origin: int, oddities: Oddities
) -> np.ndarray:
    """In pixels and inside their images, without empty boxes or repeats."""
    objects = dataset.objects.copy()
    boxes, limits = objects["box"], np.tile(dataset.sizes[:, ::-1].astype(np.int32), 2)
    limits = limits.repeat(dataset.box_counts(), 0)
    if relative:
        boxes[:] = _in_pixels(boxes, limits)
    if pixel_origin:
        # An `xmin` of 0 in a file that counts from 1 is the edge, not a box past it.
        boxes[:, :2] -= boxes[:, :2].clip(0, 1)
    first = _first_of_its_kind(objects)
    outside = np.unique(np.flatnonzero((boxes < 0) | (boxes > limits)) // 4)
    clipped, past = boxes[outside].clip(0, limits[outside]), np.zeros(len(boxes), bool)
    past[outside] = (abs(boxes[outside] - clipped) > 1e-6).any(1)
    boxes[outside] = clipped
    x1, y1, x2, y2 = boxes.astype(np.float32).T
    solid = (x2 > x1) & (y2 > y1)
    for kind, chosen in {
        "boxes clipped to their image": solid & past,
        "boxes dropped for having no area": ~solid,
        "boxes dropped as repeats": solid & ~first,
    }.items():
        oddities[kind] += [dataset.records[image].name for image in objects["image"][chosen]]
    return objects if (solid & first).all() else objects.compress(solid & first)


def _refuse_wrong_boxes(found: Dataset, options: ReadOptions, relative: bool) -> None:
    counts, images, boxes = found.box_counts(), found.objects["image"], found.objects["box"]

    def place(image: int) -> str:
        record = found.records[image]
        return f"{record.annotation} (image {record.name})"

    if counts.max() > options.max_boxes:
        raise UserError(
            f"{place(int(counts.argmax()))} has {counts.max()} boxes. "
            f"If that is right, raise data.max_boxes from {options.max_boxes}."
        )
    x1, y1, x2, y2 = boxes.T
    largest = np.maximum(np.maximum(abs(x1), abs(y1)), np.maximum(abs(x2), abs(y2)))
    if (wild := ~(largest < 1e12)).any():
        raise UserError(
            f"{place(images[wild][0])} has a box that is not finite. Mend or remove it."
        )
    if relative and (far := largest > 2.5).any():
        raise UserError(
            f"{place(images[far][0])} has a coordinate of {largest[far][0]:g}.\n"
            "Are they pixels? Give them as shares of the image's size, from 0 to 1."
        )
    if (inverted := (x2 < x1) | (y2 < y1)).sum() > max(1, len(boxes) / 10):
        raise UserError(
            f"{place(images[inverted][0])}: {inverted.sum()} of {len(boxes)} boxes in this split "
            "end before they start.\nAre x, y, width and height taken for corners, or the reverse?"
        )
    # A width given as a share may reach past 1 when it is added to a centre.
    small = np.flatnonzero(largest <= 1.5)
    if not relative and len(small):
        fractional = small[(boxes[small] % 1).any(1)]
        all_small = np.bincount(images[small], minlength=len(counts)) == counts
        suspects = images[fractional][all_small[images[fractional]]]
        if len(suspects):
            raise UserError(
                f"{place(suspects[0])}: no coordinate is above 1.\n"
                "Are they shares of the image's size? Give them in pixels."
            )


def _with_sound_images(
    found: Dataset, where: str, options: ReadOptions, decode: bool, oddities: Oddities
) -> Dataset:
    records, faults = list(found.records), {}
    for index, record in enumerate(records):
        if record.file is None:
            faults[index] = _absence(record)
        elif not record.annotation:
            oddities["images without an annotation, taken as background"].append(record.name)
    if len({record.file for record in records}) < len(records):
        uses = collections.Counter(record.file for record in records)
        twice = [record.name for record in records if record.file and uses[record.file] > 1]
        oddities["images listed more than once"] += dict.fromkeys(twice)
    if decode:
        files = {i: record.file for i, record in enumerate(records) if record.file is not None}
        verdicts = inspect_images(list(files.values()), where, options.max_megapixels)
        for index, seen in zip(files, verdicts, strict=True):
            if isinstance(seen, str):
                faults[index] = seen
            else:
                records[index] = _measured(records[index], seen, options, oddities)
    elif not options.exif_rotation:
        records = [record._replace(rotate=False) for record in records]
    if faults and (not options.skip_missing or len(faults) == len(records)):
        raise _unreadable(where, records, [faults[index] for index in sorted(faults)])
    dataset = dataclasses.replace(found, records=records)
    oddities[SKIPPED] += [records[index].name for index in sorted(faults)]
    return dataset.take([i for i in range(len(records)) if i not in faults]) if faults else dataset


def _absence(record: Record) -> str:
    if record.annotation and not record.annotation.endswith(record.name):
        return f"There is no image for {record.name}, in {record.annotation}."
    return f"There is no image for {record.annotation or record.name}."


def _unreadable(where: str, records: list[Record], faults: list[str]) -> UserError:
    if all(record.file is None for record in records):
        mend = "Give the folder that holds the images too, or name theirs in data.image_root."
    elif len(faults) == len(records):
        mend = "Restore them."
    else:
        mend = SKIP_MEND
    lines = [f"{where}: {len(faults)} of {len(records)} images are missing or unreadable."]
    lines += faults[:10]
    if len(faults) > 10:
        lines.append(f"... and {len(faults) - 10} more; `check` lists them.")
    return UserError("\n  ".join(lines) + f"\n{mend}")


def _measured(record: Record, seen: Inspection, options: ReadOptions, oddities: Oddities) -> Record:
    """With its true size, in the frame in which its boxes were drawn."""
    header, stated, rotate = seen.header, all(record.size), options.exif_rotation
    if stated and record.size not in (header.stored, header.displayed):
        raise UserError(
            f"{record.annotation} says that its image is {record.size[1]}x{record.size[0]}, but "
            f"{record.file} is {header.displayed[1]}x{header.displayed[0]}.\n"
            "Was it resized after labelling? Restore the image, or scale the annotation."
        )
    if stated and header.stored != header.displayed:
        rotate = record.size == header.displayed
    elif header.rotated:
        frame = "displayed" if rotate else "stored"
        kind = f"images with an EXIF rotation, taken as {frame} (data.exif_rotation)"
        oddities[kind].append(record.name)
    if seen.deep:
        oddities["16-bit images, scaled to 8 by their largest value"].append(record.name)
    size = header.displayed if rotate else header.stored
    return record._replace(size=size, rotate=rotate, seen=seen)


def _in_pixels(boxes: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """A whole pixel that was divided by the size and stored as float32 comes back whole."""
    pixels = boxes * limits
    return np.where(abs(pixels - pixels.round()) <= 1e-7 * limits, pixels.round(), pixels)


def _first_of_its_kind(objects: np.ndarray) -> np.ndarray:
    """False for a row whose image, class and box have come before."""
    # Sorting whole rows is slow, so only those that tie on one mixed number are compared.
    x1, y1, x2, y2 = objects["box"].T
    mixed = 1e4 * objects["image"] + 2**0.5 * x1 + 3**0.5 * y1 + 5**0.5 * x2 + 7**0.5 * y2
    ordered = np.sort(mixed)
    suspects = np.flatnonzero(np.isin(mixed, ordered[1:][ordered[1:] == ordered[:-1]]))
    rows = np.column_stack([objects[field][suspects] for field in ("image", "label", "box")])
    first = np.ones(len(objects), bool)
    first[suspects] = False
    first[suspects[np.unique(rows, axis=0, return_index=True)[1]]] = True
    return first
