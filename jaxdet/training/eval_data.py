"""The split that a trained model is scored on, where the data may not be the run's own."""

import contextlib
import os
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from jaxdet.data import tiles
from jaxdet.data.dataset import Dataset
from jaxdet.data.layout import TRAINING
from jaxdet.data.opening import TFDS_PREFIX
from jaxdet.data.scenes import draw_scene
from jaxdet.data.splits import HOLDOUT, Splits
from jaxdet.errors import UserError, hushed
from jaxdet.inference import Model


def to_score(
    model: Model, split: str | None, trained: ConfigDict | None, may_lack_labels: bool = False
) -> tuple[str, Dataset]:
    """`trained` is the config that it was trained with, if that is known."""
    data, splits = model.config.data, Splits(model.config)
    is_other = not trained or Path(data.path).name != Path(trained.data.path).name
    split = split or _default_split(splits, data, is_other)
    if split == HOLDOUT and not _is_own_holdout(splits, data):
        raise UserError(
            "This run held out no such images: the data, its splits or the seed are not those "
            "that it trained with.\nName one of the dataset's own splits with --split."
        )
    if may_lack_labels and not len(splits.split(split).objects):
        return split, splits.split(split).for_model(data.class_names)
    dataset = model.for_scoring(splits.thinned(split), f"The split '{split}'")
    if not is_other:
        splits.warn_if_trained_on(split)
    elif trained and trained.data.path:  # Another dataset may repeat that one.
        warn_if_trained_on(trained, split, dataset)
    return split, dataset


def labels_to_score(config: ConfigDict, split: str | None) -> tuple[str, Dataset]:
    """For detections that no model of ours makes. The images need not be there."""
    splits = Splits(config, "labels")
    split = split or _default_split(splits, config.data, is_other=True)
    return split, splits.for_scoring(split, splits.split(split).class_names)


def warn_if_trained_on(trained: ConfigDict, split: str, dataset: Dataset) -> None:
    """If the data that a run was trained on is still at hand."""
    if os.path.exists(trained.data.path or "."):
        with contextlib.suppress(UserError):
            Splits(trained).warn_if_trained_on(split, dataset)


def sample_images(model: Model, count: int = 4) -> list[np.ndarray]:
    """Some that it was scored on or, where those are not at hand, generated ones."""
    data = model.config.data
    if data.fingerprint and not data.path.startswith(TFDS_PREFIX):  # That might be downloaded.
        with contextlib.suppress(UserError), hushed():
            records = Splits(model.config, "light").split(data.eval_splits[0]).records[:count]
            tiling = tiles.Tiling.of(model.config)
            return [tiles.cover(r.size, *tiling)[0].cut(r.pixels()).copy() for r in records]
    return [draw_scene(np.random.default_rng(seed)).image for seed in range(count)]


def _default_split(splits: Splits, data: ConfigDict, is_other: bool) -> str:
    """The run's first. Of another dataset, the split that is named or is there to be scored."""
    source, first = splits.source, (*data.eval_splits, "val")[0]
    if is_other and not (first == HOLDOUT and _is_own_holdout(splits, data)):
        only = next(iter(source.splits)) if len(source.splits) == 1 else None
        choices = (
            source.named,
            source.find(first),
            source.find("val"),
            None if only in TRAINING else only,
        )
        first = next(filter(None, choices), first)
    return first if first == HOLDOUT else source.require(first)


def _is_own_holdout(splits: Splits, data: ConfigDict) -> bool:
    with contextlib.suppress(UserError):
        return HOLDOUT in data.eval_splits and splits.fingerprint() == data.fingerprint
    return False
