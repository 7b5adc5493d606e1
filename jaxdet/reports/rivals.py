"""The other side of a comparison: a run, an export or a results file, on the same images."""

from pathlib import Path
from typing import Any

from jaxdet import api
from jaxdet.analysis import Analysis, analyse
from jaxdet.data.dataset import Dataset
from jaxdet.errors import UserError
from jaxdet.training.eval_data import warn_if_trained_on


def analysed(source: api.PathLike, split: str, dataset: Dataset, **options: Any) -> Analysis:
    """A model is scored by its own config. `options` are those of `load`."""
    try:
        if Path(source).suffix.lower() == ".json":
            return analyse(source, dataset)
        model = api.load(source, **options)
    except UserError as error:
        raise UserError(f"--against: {str(error).removeprefix('--workdir: ')}") from error
    if model.config.data.fingerprint:
        warn_if_trained_on(model.config, split, dataset)
    return analyse(model, dataset)
