"""Writing a dataset in another format."""

import dataclasses
import importlib
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from jaxdet.conventions import ANY_CLASS
from jaxdet.data.dataset import Dataset
from jaxdet.data.writers.exported import Splits, class_names, safe
from jaxdet.errors import UserError, first_few

log = logging.getLogger(__name__)


def check_destination(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"--output: {folder} is not an empty folder. Name a new one.")


def convert(splits: Splits, form: str, folder: Path) -> None:
    """Into a new or empty folder, which gets all of the dataset or none of it."""
    check_destination(folder)
    writer = importlib.import_module(f"jaxdet.data.writers.{form}")
    kept = {safe(name): _with_named_classes(d) for name, d in splits.items()}
    for what in writer.LOSES:
        if lost := _LOSSES[what](kept):
            log.warning("This format has no place for %s. Left out: %s", what, lost)
    folder = Path(os.path.realpath(folder))
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
        (draft := Path(scratch, folder.name)).mkdir()
        writer.write(kept, draft)
        folder.mkdir(exist_ok=True)  # Not replaced: it may be a mount, or the working directory.
        for path in draft.iterdir():
            shutil.move(path, folder)


def _with_named_classes(dataset: Dataset) -> Dataset:
    unnamed = dataset.objects["label"] == ANY_CLASS
    if unnamed.any():
        log.warning(
            "No format has ignore regions without a class (data.ignore_classes). Left out: %d",
            unnamed.sum(),
        )
    return dataclasses.replace(dataset, objects=dataset.objects.compress(~unnamed))


def _unused_classes(splits: Splits) -> str:
    used = set(np.concatenate([dataset.objects["label"] for dataset in splits.values()]).tolist())
    names = class_names(splits)
    return first_few([name for label, name in enumerate(names) if label not in used])


_LOSSES: dict[str, Callable[[Splits], object]] = {
    "masks": lambda splits: sum((d.objects["mask"] >= 0).sum() for d in splits.values()),
    "ignore regions": lambda splits: sum(d.ignored.sum() for d in splits.values()),
    "unused classes": _unused_classes,
}
