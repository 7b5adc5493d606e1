"""The splits of the formats that have a file for each: COCO, CSV and TFRecord."""

import collections
import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxdet.data.dataset import Dataset, Oddities
from jaxdet.data.layout import TRAINING, split_of
from jaxdet.data.source import Reader, Source
from jaxdet.errors import UserError


def by_file(
    readers: Mapping[Path, Reader],
    class_names: Sequence[str],
    root: Path,
    oddities: Oddities,
    told: Mapping[Path, str | None] | None = None,
) -> Source:
    """A file's name or folder says which split it is, unless `told` does.

    Files that say nothing may be the whole from which the splits were drawn. Beside a training
    file they stand apart, under their own names. Otherwise they are `train`, less the other splits.
    """
    said = {path: split_of(path, root) for path in readers} | dict(told or {})
    has_training = any(split in TRAINING for split in said.values())
    names = {path: os.path.splitext(os.path.relpath(path, root))[0] for path in readers}
    groups = collections.defaultdict(list)
    for path, split in said.items():
        short = os.path.basename(names[path]).removeprefix("instances_")
        groups[split or (short if has_training else "train")].append(path)

    def reader(paths: list[Path]) -> Reader:
        return functools.partial(_joined, {path: readers[path] for path in paths}, class_names)

    splits = {split: reader(paths) for split, paths in groups.items()}
    if not has_training and "train" in groups and len(groups) > 1:
        others = [readers[path] for path, split in said.items() if split]
        splits["train"] = functools.partial(_remainder, splits["train"], others)
    parts, oddities = dict[str, Reader](), Oddities(oddities)
    for split, paths in groups.items():
        if len(paths) > 1:
            parts |= {names[path]: reader([path]) for path in paths}
            oddities[f"files joined as '{split}'"] = [names[path] for path in paths]
    return Source(tuple(class_names), splits, parts, oddities)


def _joined(readers: Mapping[Path, Reader], class_names: Sequence[str]) -> Dataset:
    parts = {path: read() for path, read in readers.items()}
    if len(parts) > 1:
        _refuse_shared_images(parts)
    return Dataset.joined(list(parts.values()), class_names)


def _refuse_shared_images(parts: Mapping[Path, Dataset]) -> None:
    owners: dict[str, Path] = {}
    for path, part in parts.items():
        for record in part.records:
            if record.file and (other := owners.setdefault(str(record.file), path)) != path:
                raise UserError(
                    f"{other} and {path} are taken for one split, but both label {record.name}.\n"
                    "Move one away, or name the right file in data.path."
                )


def _remainder(read_whole: Reader, others: Sequence[Reader]) -> Dataset:
    whole = read_whole()
    taken = {str(record.file) for read in others for record in read().records if record.file}
    rest = whole.take([i for i, r in enumerate(whole.records) if str(r.file) not in taken])
    left = [record.name for record in whole.records if str(record.file) in taken]
    oddities = Oddities(rest.oddities, {"images left out, as another split has them": left})
    return dataclasses.replace(rest, oddities=oddities)
