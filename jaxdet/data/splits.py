"""Opening a dataset, and choosing the splits to train on and to score."""

import collections
import dataclasses
import functools
import hashlib
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pydantic
from ml_collections import ConfigDict

from jaxdet.data.dataset import Dataset, Source
from jaxdet.data.formats import voc
from jaxdet.data.records import Oddities, ReadOptions
from jaxdet.errors import UserError, first_few, suggest

log = logging.getLogger(__name__)

HOLDOUT = "holdout"  # The share of the training split that stands in for a validation split.
_TRAINING = ("train", "training", "trainval")
_VALIDATION = ("val", "valid", "validation")


def open_source(path: str | os.PathLike[str], options: ReadOptions) -> Source:
    if not os.fspath(path):
        from jaxdet.data.formats import shapes  # TFDS takes a second to import.

        return shapes.read()
    root = Path(path).expanduser()
    if not root.is_dir():
        state = "is not a folder" if root.exists() else "does not exist"
        raise UserError(f"data.path: {path} {state}. Give the folder of a Pascal VOC dataset.")
    source = voc.read(Path(os.path.abspath(root)), options)
    spellings = collections.defaultdict(list)
    for name in source.class_names:
        spellings["".join(name.casefold().split())].append(repr(name))
    oddities = Oddities()
    oddities["classes kept apart that differ only in case or spacing"] = [
        " and ".join(names) for names in spellings.values() if len(names) > 1
    ]
    oddities.report(str(path))
    return source


def _find(source: Source, split: str) -> str:
    """A split by its name, or by another word for the same thing."""
    others = _VALIDATION if split in _VALIDATION else _TRAINING if split == "train" else ()
    for name in (split, *others):
        if name in source.splits:
            return name
    raise UserError(f"The dataset has no split '{split}'. {suggest('', source.splits)}")


def open_dataset(
    path: str | os.PathLike[str] = "", split: str = "train", **options: Any
) -> Dataset:
    """One split of a Pascal VOC folder or, without a path, of the built-in generated set.

    `options` are the fields `skip_missing`, `pixel_origin`, `exif_rotation` and `max_boxes` of
    `config.data`.
    """
    try:
        checked = pydantic.TypeAdapter(ReadOptions).validate_python(options)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise UserError(f"open_dataset: {fault['loc'][0]}: {fault['msg']}.") from None
    source = open_source(path, checked)
    return Dataset(source.splits[_find(source, split)](), source.class_names)


class Splits:
    """A config's dataset, divided as the config asks."""

    def __init__(self, config: ConfigDict) -> None:
        self._data, self._seed = config.data, config.seed
        options = {field.name: config.data[field.name] for field in dataclasses.fields(ReadOptions)}
        self._source = open_source(config.data.path, ReadOptions(**options))
        self._read = functools.cache(self._read_split)
        self.class_names = self._source.class_names

    @functools.cached_property
    def train_name(self) -> str:
        return _find(self._source, self._data.train_split)

    @functools.cached_property
    def eval_names(self) -> tuple[str, ...]:
        """As configured; else the dataset's validation split, unless that is trained on."""
        if self._data.eval_splits:
            names = self._data.eval_splits
            return tuple(
                dict.fromkeys(
                    name if name == HOLDOUT else _find(self._source, name) for name in names
                )
            )
        for name in _VALIDATION:
            if name in self._source.splits and 2 * len(self._shared(name)) < len(self._read(name)):
                return (name,)
        return (HOLDOUT,)

    def for_training(self) -> Dataset:
        dataset = self._read(self.train_name)
        if HOLDOUT in self.eval_names:
            held, dataset = self._hold_out()
            log.warning(
                "No separate validation split: holding out %d of the %d images of '%s' "
                "as '%s' (data.holdout).",
                len(held), len(held) + len(dataset), self.train_name, HOLDOUT,
            )  # fmt: skip
        for name in self.eval_names:
            self._warn_if_trained_on(name)
        if not dataset.box_counts().any():
            raise UserError(f"The split '{self.train_name}' has no labelled object to train on.")
        return dataset

    def for_scoring(self, name: str, class_names: Sequence[str]) -> Dataset:
        """A split, with its classes numbered as a model's are."""
        return self._split(name).for_scoring(class_names, f"The split '{name}'")

    def _warn_if_trained_on(self, name: str) -> None:
        if name not in (HOLDOUT, self.train_name) and (shared := self._shared(name)):
            counted = f"{len(shared)} ({first_few(shared, 3)})"
            log.warning("Images in both '%s' and '%s': %s", self.train_name, name, counted)

    def fingerprint(self) -> str:
        """Of which images are trained on and which are scored. Labels may change under it."""
        splits = map(self._split, (self.train_name, *self.eval_names))
        listing = [sorted((record.name, record.size) for record in s.records) for s in splits]
        return hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:16]

    def _split(self, name: str) -> Dataset:
        return self._hold_out()[0] if name == HOLDOUT else self._read(_find(self._source, name))

    def _read_split(self, name: str) -> Dataset:
        return Dataset(self._source.splits[name](), self.class_names)

    def _shared(self, name: str) -> list[str]:
        trained = {record.digest or record.name for record in self._read(self.train_name).records}
        return [r.name for r in self._split(name).records if (r.digest or r.name) in trained]

    def _hold_out(self) -> tuple[Dataset, Dataset]:
        """The held-out share, and the rest. The draw goes by name, not by file order."""
        records = self._read(self.train_name).records
        if len(records) < 2:
            raise UserError(
                f"The split '{self.train_name}' has too few images to hold any out. To score on "
                f"the training images, say --config.data.eval_splits={self.train_name}."
            )
        ranked = sorted(
            records, key=lambda r: hashlib.sha256(os.fsencode(f"{self._seed}/{r.name}")).digest()
        )
        count = min(max(1, round(self._data.holdout * len(records))), len(records) - 1)
        return Dataset(ranked[:count], self.class_names), Dataset(ranked[count:], self.class_names)
