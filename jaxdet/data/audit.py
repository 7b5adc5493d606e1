"""What is worth knowing about a dataset before training on it."""

import collections
import itertools
import os
from collections.abc import Container, Mapping

import numpy as np
from ml_collections import ConfigDict

from jaxdet.data import canvases
from jaxdet.data.composing import group_of
from jaxdet.data.dataset import Dataset, Oddities
from jaxdet.data.files import is_image, names_in
from jaxdet.data.layout import usual_name
from jaxdet.data.soundness import SKIPPED
from jaxdet.errors import first_few
from jaxdet.structs import Instances

TINY = 4  # Pixels. A box with a shorter side is hardly there for a network.
_ALIKE = 24  # Bits of 256 in which two looks may differ. Unrelated photographs differ in about 128.


def overlaps(splits: Mapping[str, Dataset], group_by: str = "") -> Oddities:
    """Copies within a split, and images or groups that two splits share."""
    found, copies = Oddities(), {name: _by_digest(dataset) for name, dataset in splits.items()}
    for name in splits:
        repeated = (names for names in copies[name].values() if len(names) > 1)
        found[f"copies within '{name}'"] = [" = ".join(names) for names in repeated]
    for a, b in itertools.combinations(splits, 2):
        if {usual_name(a), usual_name(b)} in ({"trainval", "train"}, {"trainval", "val"}):
            continue  # It is meant to hold them both.
        found[f"images in both '{a}' and '{b}'"] = [
            name if name in copies[a][digest] else f"{copies[a][digest][0]} = {name}"
            for digest, names in copies[b].items()
            if digest in copies[a]
            for name in names
        ]
        found[f"images of '{b}' that look like one of '{a}'"] = _alike(
            splits[a], splits[b], copies[a]
        )
        if group_by:
            ours, theirs = ({group_of(r, group_by) for r in splits[n].records} for n in (a, b))
            found[f"groups in both '{a}' and '{b}'"] = sorted(ours & theirs)
    return Oddities(found)


def unlisted(splits: Mapping[str, Dataset]) -> Oddities:
    """Images that lie among those of a COCO or CSV file, and that none lists."""
    records = [record for dataset in splits.values() for record in dataset.records]
    listed = {
        str(r.file) for r in records if r.annotation.lower().endswith((".json", ".csv", ".tsv"))
    }
    skipped = {os.path.basename(n) for d in splits.values() for n in d.oddities.get(SKIPPED, ())}
    beside = (
        os.path.join(folder, name)
        for folder in set(map(os.path.dirname, listed))
        for name in names_in(folder) - skipped
        if is_image(name) and name[0] != "."
    )
    return Oddities({"images in no split, left out": sorted(set(beside) - listed)})


def _by_digest(dataset: Dataset) -> dict[bytes, list[str]]:
    names = collections.defaultdict(list)
    for record in dataset.records:
        if record.seen:
            names[record.seen.digest].append(record.name)
    return dict(names)


def _alike(a: Dataset, b: Dataset, digests: Container[bytes]) -> list[str]:
    """Such as a copy that was resized or saved again. Exact copies (`digests`) are left out."""
    ours = {r.seen.look: r.name for r in a.records if r.seen and r.seen.look}
    theirs = [
        (r.seen.look, r.name)
        for r in b.records
        if r.seen and r.seen.look and r.seen.digest not in digests
    ]
    # Looks that differ in few bits almost surely agree in one of their sixteen pairs of bytes, so
    # only those are compared. The first pair holds the coarsest shapes, which many images share.
    starts, buckets = range(2, 32, 2), collections.defaultdict(list)
    for look, start in itertools.product(ours, starts):
        buckets[start, look[start : start + 2]].append(look)

    def twin(look: bytes) -> str | None:
        bits = int.from_bytes(look)
        for start in starts:
            for other in buckets.get((start, look[start : start + 2]), ())[:50]:
                if (int.from_bytes(other) ^ bits).bit_count() <= _ALIKE:
                    return ours[other]
        return None

    return [f"{found} ~ {name}" for look, name in theirs if (found := twin(look))]


def placed_boxes(dataset: Dataset, data: ConfigDict) -> tuple[np.ndarray, np.ndarray]:
    """Each object on the network's canvas, unaugmented, and a number for its image or tile."""
    objects, windows = dataset.objects.compress(~dataset.ignored), canvases.windows(dataset, data)
    distinct, which = np.unique(windows, axis=0, return_inverse=True)
    # Where the points (0, 0) and (1, 1) land gives each placement's shift and scale.
    unit = Instances.of([[0, 0, 0, 0], [1, 1, 1, 1]], [0, 0])
    placements = (canvases.placement((h, w), data) for h, w in distinct.tolist())
    zero, one = np.stack([p.place(unit).boxes for p in placements], 1)[:, which[objects["image"]]]
    sides = windows[objects["image"], ::-1]
    cells = (objects["box"][:, :2] + objects["box"][:, 2:]) / 2 // sides
    boxes = (objects["box"] - np.tile(cells * sides, 2)) * (one - zero) + zero
    views = (objects["image"].astype(np.int64) << 32) + (cells @ [1, 2**16]).astype(np.int64)
    return boxes.astype(np.float32), views


def remarks(training: Dataset, scored: Mapping[str, Dataset], boxes: np.ndarray) -> list[str]:
    """The quick part of `check`: faults of whole splits, and of the training `placed_boxes`."""
    names, lines = np.array(training.class_names, object), []
    trained = training.class_counts()[1] > 0
    if not trained.all():
        listed = first_few(names[~trained].tolist())
        lines.append(f"Classes with no object to train on: {(~trained).sum()} ({listed})")
    for name, split in scored.items():
        if (unscored := trained & (split.class_counts()[1] == 0)).any():
            listed = first_few(names[unscored].tolist())
            lines.append(
                f"Classes with no object to score in '{name}': {unscored.sum()} ({listed})"
            )
    if (tiny := ((boxes[:, 2:] - boxes[:, :2]).min(1) < TINY).mean()) > 0.05:
        lines.append(
            f"{tiny:.0%} of the boxes are under {TINY} pixels across after resizing. "
            "Raise data.size, or put random_tile first in data.augment."
        )
    return lines
