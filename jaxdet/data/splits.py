"""Opening a dataset, and choosing the splits to train on and to score."""

import contextlib
import functools
import hashlib
import json
import logging
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pydantic
from ml_collections import ConfigDict

from jaxdet.data.composing import draw, open_source
from jaxdet.data.dataset import Dataset, Record
from jaxdet.data.layout import VALIDATION
from jaxdet.data.options import SourceOptions
from jaxdet.data.soundness import Scrutiny
from jaxdet.errors import UserError, first_few
from jaxdet.parts import explain

log = logging.getLogger(__name__)

HOLDOUT = "holdout"  # The share of the training split that stands in for a validation split.
SAMPLE = "train_sample"  # Some of the training images, drawn once.
_SAMPLED = 500  # Unless `eval.train_sample` says how many.


def open_dataset(
    path: str | os.PathLike[str] = "", split: str = "train", *, seed: int = 0, **options: Any
) -> Dataset:
    """One split of a dataset in any format or, without a path, of the built-in generated set.

    `options` are the fields of `config.data` that decide what a dataset holds, such as `format`,
    `skip_missing`, `join` and `classes`. `seed` is that of `divide`.
    """
    try:
        checked = SourceOptions(path=os.fspath(path), **options)
    except pydantic.ValidationError as error:
        raise UserError(explain(error, "open_dataset")) from None
    return open_source(checked, seed, scrutiny="light").read(split)


def source_options(data: ConfigDict) -> SourceOptions:
    return SourceOptions(**{field: data[field] for field in SourceOptions.model_fields})


def identity(record: Record) -> bytes | str:
    """Equal for copies of one image file."""
    return record.seen.digest if record.seen else record.name


class Splits:
    """A config's dataset, divided as the config asks."""

    def __init__(self, config: ConfigDict, scrutiny: Scrutiny = "full") -> None:
        self._data, self._eval, self._seed = config.data, config.eval, config.seed
        is_trained = bool(config.data.class_names)
        self.source = open_source(
            source_options(config.data), config.seed, scrutiny=scrutiny, strict=not is_trained
        )
        self.class_names = self.source.class_names

    @functools.cached_property
    def train_name(self) -> str:
        return self.source.require(self._data.train_split)

    @functools.cached_property
    def eval_names(self) -> tuple[str, ...]:
        """As configured; else the dataset's validation split, unless that is trained on."""
        if names := self._data.eval_splits:
            return tuple(
                dict.fromkeys(n if n == HOLDOUT else self.source.require(n) for n in names)
            )
        for name in dict.fromkeys(filter(None, map(self.source.find, VALIDATION))):
            if 2 * len(self._shared(name)) < len(self.source.read(name)):
                return (name,)
        return (HOLDOUT,)

    def for_training(self) -> Dataset:
        dataset = self.source.read(self.train_name)
        if HOLDOUT in self.eval_names:
            whole, (held, dataset) = len(dataset), self._held_out
            log.warning(
                "No separate validation split: holding out %d of the %d images of '%s' "
                "as '%s' (data.holdout).",
                len(held), whole, self.train_name, HOLDOUT,
            )  # fmt: skip
            if copies := whole - len(held) - len(dataset):
                log.warning("Copies of held-out images, left out of training: %d", copies)
        for name in dict.fromkeys(filter(None, (*self.eval_names, self.source.find("test")))):
            self.warn_if_trained_on(name)
        if dataset.ignored.all():
            raise UserError(f"The split '{self.train_name}' has no labelled object to train on.")
        return dataset

    def warn_if_trained_on(self, name: str, scored: Dataset | None = None) -> None:
        """Of a split, or of another dataset. What cannot be read is for its user to report."""
        with contextlib.suppress(UserError):
            if not scored and name in (self.train_name, SAMPLE):
                return
            if shared := self._shared(name, scored):
                counted = f"{len(shared)} ({first_few(shared, 3)})"
                log.warning("Images in both '%s' and '%s': %s", self.train_name, name, counted)

    def for_scoring(self, name: str, class_names: Sequence[str]) -> Dataset:
        """A split, with its classes numbered as a model's are."""
        return self.thinned(name).for_scoring(class_names, f"The split '{name}'")

    def thinned(self, name: str) -> Dataset:
        """The part of a split that `eval.stride` and `eval.max_images` leave."""
        dataset = self.split(name)
        kept = range(0, len(dataset), self._eval.stride)[: self._eval.max_images or None]
        if name == SAMPLE or len(kept) == len(dataset):
            return dataset
        log.warning(
            "Scoring %d of the %d images of '%s' (eval.max_images, eval.stride).",
            len(kept), len(dataset), name,
        )  # fmt: skip
        return dataset.take(kept)

    def fingerprint(self) -> str:
        """Of which images are trained on and which are scored. By their names and sizes alone."""
        splits = map(self.split, (self.train_name, *self.eval_names))
        listing = [sorted((record.name, record.size) for record in s.records) for s in splits]
        return hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:16]

    def split(self, name: str) -> Dataset:
        if name == SAMPLE and not self.source.find(SAMPLE):
            whole = self._held_out[1] if HOLDOUT in self.eval_names else self.split(self.train_name)
            order = np.random.default_rng(self._seed).permutation(len(whole))
            return whole.take(np.sort(order[: self._eval.train_sample or _SAMPLED]))
        return self._held_out[0] if name == HOLDOUT else self.source.read(name)

    def _shared(self, name: str, scored: Dataset | None = None) -> list[str]:
        holds_out = HOLDOUT in (name, *self._data.eval_splits)
        training = self._held_out[1] if holds_out else self.source.read(self.train_name)
        trained = set(map(identity, training.records))
        return [r.name for r in (scored or self.split(name)).records if identity(r) in trained]

    @functools.cached_property
    def _held_out(self) -> tuple[Dataset, Dataset]:
        """The held-out share, and the rest."""
        dataset, share = self.source.read(self.train_name), self._data.holdout
        held, rest = draw(dataset, (share, 1 - share), self._seed, self._data.group_by, False)
        # To train on a copy of a held-out image would spoil the score.
        scored = {identity(dataset.records[index]) for index in held}
        rest = [index for index in rest if identity(dataset.records[index]) not in scored] or rest
        return dataset.take(held), dataset.take(rest)
