"""A run's record, as charts."""

import re
from collections.abc import Sequence

import pandas as pd

from jaxdet.data.splits import SAMPLE
from jaxdet.training.journal import read_rows
from jaxdet.training.workdir import Workdir
from jaxdet.viz import scores as charts
from jaxdet.viz.pictures import Picture

_CHARTS = {  # The keys of `metrics.jsonl` that each shows.
    "Scores": r"SPLIT/((mask/|voc\w*/)?AP|(mask/)?AP50|proposals/AR100)",
    "Loss": r"SPLIT/loss",
    "Terms of the training loss": r"train/loss/.+",
    "Learning rate": r"train/learning_rate",
    "Gradient norm": r"train/gradient_norm",
}


def of(run: Workdir, eval_splits: Sequence[str]) -> dict[str, Picture]:
    """By title. A split is told by its name, which may hold a slash, as `VOC2007/test` does."""
    record, pictures = pd.DataFrame(read_rows(run)), {}
    any_split = "|".join(map(re.escape, ("train", SAMPLE, *eval_splits)))
    for title, pattern in _CHARTS.items():
        keys = filter(re.compile(pattern.replace("SPLIT", f"({any_split})")).fullmatch, record)
        series = {key: record[["step", key]].dropna().T.to_numpy() for key in keys}
        if series:
            pictures[title] = charts.lines(
                title, series, xlabel="Step", ylim=(0, 1.02 if title == "Scores" else None)
            )
    return pictures
