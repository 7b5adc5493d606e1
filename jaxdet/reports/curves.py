"""A run's record, as charts."""

import re

import pandas as pd

from jaxdet.training.journal import read_rows
from jaxdet.training.workdir import Workdir
from jaxdet.viz import scores as charts
from jaxdet.viz.pictures import Picture

_CHARTS = {  # The keys of `metrics.jsonl` that each shows.
    "Scores": r"[^/]+(/mask|/voc\w*)?/AP|[^/]+(/mask)?/AP50|[^/]+/proposals/AR100",
    "Loss": r"[^/]+/loss",
    "Terms of the training loss": r"train/loss/.+",
    "Learning rate": r"train/learning_rate",
    "Gradient norm": r"train/gradient_norm",
}


def of(run: Workdir) -> dict[str, Picture]:
    """By title."""
    record, pictures = pd.DataFrame(read_rows(run)), {}
    for title, pattern in _CHARTS.items():
        series = {
            key: record[["step", key]].dropna().T.to_numpy()
            for key in record
            if re.fullmatch(pattern, key)
        }
        if series:
            pictures[title] = charts.lines(
                title, series, xlabel="Step", ylim=(0, 1.02 if title == "Scores" else None)
            )
    return pictures
