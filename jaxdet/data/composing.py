"""A dataset as a config asks for it: joined with others, its classes chosen, its splits drawn."""

import collections
import dataclasses
import functools
import hashlib
import os
import re
from collections.abc import Sequence

import numpy as np

from jaxdet.data.dataset import Dataset, Oddities, Record
from jaxdet.data.layout import STANDARD, rank, usual_name
from jaxdet.data.opening import open_one
from jaxdet.data.options import SourceOptions
from jaxdet.data.soundness import Scrutiny
from jaxdet.data.source import Source
from jaxdet.errors import UserError, suggest

AGNOSTIC = "object"


def open_source(
    options: SourceOptions, seed: int = 0, *, scrutiny: Scrutiny = "full", strict: bool = True
) -> Source:
    """Without `strict`, options may name classes that the data lacks, as a trained model's may."""
    datasets = options.datasets()
    # Copies of an image are kept in one split, and only decoding finds them.
    sources = [open_one(dataset, "full" if options.divide else scrutiny) for dataset in datasets]
    if strict:
        _require("rename", [old for old, _ in options.rename], sources)
        for item, source in zip(options.join, sources[1:], strict=True):
            _require("join", [old for old, _ in item.get("rename", ())], [source])
    sources = [_renamed(s, dict(d.rename)) for s, d in zip(sources, datasets, strict=True)]
    source = _joined(sources) if options.join else sources[0]
    if strict:
        _require("classes", options.classes, [source])
        _require("ignore_classes", options.ignore_classes, [source])
    source = _selected(source, options)
    return _divided(source, options, seed) if options.divide else source


def _require(field: str, names: Sequence[str], sources: Sequence[Source]) -> None:
    known = dict.fromkeys(name for source in sources for name in source.class_names)
    for name in names:
        if name not in known:
            raise UserError(f"data.{field}: there is no class '{name}'. {suggest(name, known)}")


def _renamed(source: Source, becomes: dict[str, str]) -> Source:
    names = tuple(dict.fromkeys(becomes.get(name, name) for name in source.class_names))
    return source.map(lambda _, dataset: dataset.with_classes(names, becomes), names)


def _selected(source: Source, options: SourceOptions) -> Source:
    kept = dict.fromkeys(options.classes or source.class_names)
    names = tuple(name for name in kept if name not in options.ignore_classes)
    becomes: dict[str, str | None] = dict.fromkeys(options.ignore_classes)
    if options.class_agnostic:
        # The others get no name, lest one that is called `object` be kept.
        becomes = dict.fromkeys(source.class_names, "") | dict.fromkeys(names, AGNOSTIC) | becomes
        names = (AGNOSTIC,)
    return source.map(lambda _, dataset: dataset.with_classes(names, becomes), names)


def _joined(sources: Sequence[Source]) -> Source:
    """Split by split. An image's name starts with the number of its dataset, from 1."""
    class_names = tuple(dict.fromkeys(name for source in sources for name in source.class_names))
    members = collections.defaultdict[str, list[tuple[int, str]]](list)
    for number, source in enumerate(sources):
        training = source.find("train")
        for split in source.splits:
            members["train" if split == training else usual_name(split)].append((number, split))

    def read(pairs: list[tuple[int, str]]) -> Dataset:
        parts = []
        for number, split in pairs:
            part = sources[number].read(split)
            records = [r._replace(name=f"{number + 1}/{r.name}", id=None) for r in part.records]
            parts.append(dataclasses.replace(part, records=records, class_ids={}))
        return Dataset.joined(parts, class_names)

    scored = {number for number, _ in members.get("val", ())}
    unscored = [
        source.about for number, source in enumerate(sources) if scored and number not in scored
    ]
    oddities = Oddities({"datasets with no validation split, so not scored": unscored})
    oddities.report("data.join")
    return Source(
        class_names,
        {split: functools.partial(read, pairs) for split, pairs in members.items()},
        oddities=Oddities(oddities, *(source.oddities for source in sources)),
        about=", joined with ".join(source.about for source in sources),
    )


def _pooled(source: Source) -> Dataset:
    """All the labelled splits as one. An image that is in two counts once."""
    names = sorted(source.splits, key=rank)
    names = [name for name in names if name in STANDARD] or names
    parts = [part for part in map(source.read, names) if len(part.objects)]
    if not parts:
        raise UserError("data.divide: the dataset has no labels.")
    pool, firsts = Dataset.joined(parts, source.class_names), dict[str, int]()
    for index, record in enumerate(pool.records):
        firsts.setdefault(str(record.file), index)
    return pool.take([*firsts.values()])


def _divided(source: Source, options: SourceOptions, seed: int) -> Source:
    """With its splits drawn anew, when the first of them is read."""
    shares = {n: s for n, s in zip(("train", "val", "test"), options.divide, strict=False) if s}

    @functools.cache
    def drawn() -> tuple[Dataset, dict[str, list[int]]]:
        pool = _pooled(source)
        lots = draw(pool, [*shares.values()][::-1], seed, options.group_by, copies_together=True)
        return pool, dict(zip(reversed(shares), lots, strict=True))

    @functools.cache
    def read(name: str) -> Dataset:
        pool, lots = drawn()
        oddities = pool.oddities if name == next(iter(shares)) else Oddities()  # Told once.
        return dataclasses.replace(pool.take(sorted(lots[name])), oddities=oddities)

    splits = {name: functools.partial(read, name) for name in shares}
    return dataclasses.replace(source, splits=splits, parts={}, named="")


def group_of(record: Record, group_by: str) -> str:
    """What the pattern's first group, or else all of it, matches in the image's name."""
    if not group_by:
        return record.name
    if not (found := re.search(group_by, record.name)):
        raise UserError(
            f"data.group_by: '{group_by}' does not match the image '{record.name}'.\n"
            "It must find the group in every name, as '(.*)_' does in 'video3_0071.jpg'."
        )
    return (found[1] if found.groups() else found[0]) or ""


def draw(
    dataset: Dataset, shares: Sequence[float], seed: int, group_by: str, copies_together: bool
) -> list[list[int]]:
    """The images of each share, none empty, with no group divided.

    The draw goes by name, so neither the order of the files nor their place changes it.
    """
    groups, first_copy = collections.defaultdict[str, list[int]](list), dict[bytes, str]()
    for index, record in sorted(enumerate(dataset.records), key=lambda pair: pair[1].name):
        group = group_of(record, group_by)
        if copies_together and not group_by and record.seen:
            group = first_copy.setdefault(record.seen.digest, group)
        groups[group].append(index)
    if len(groups) < len(shares):
        what = f"groups by data.group_by ({len(groups)})" if group_by else "images"
        raise UserError(
            f"There are too few {what} to hold any out. To score on the training images, say "
            "--config.data.eval_splits=train."
        )
    ranked = sorted(groups, key=lambda name: hashlib.sha256(os.fsencode(f"{seed}/{name}")).digest())
    ends, cuts = np.cumsum([len(groups[name]) for name in ranked]), [0]
    for number, share in enumerate(np.cumsum(shares)[:-1], 1):
        nearest = 1 + int(abs(ends - round(share * len(dataset))).argmin())
        cuts.append(min(max(nearest, cuts[-1] + 1), len(ranked) - len(shares) + number))
    return [
        [index for name in ranked[start:end] for index in groups[name]]
        for start, end in zip(cuts, [*cuts[1:], len(ranked)], strict=True)
    ]
