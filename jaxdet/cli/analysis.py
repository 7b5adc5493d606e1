"""Error analysis and rankings, in the terminal."""

import pandas as pd

from jaxdet.analysis import Analysis
from jaxdet.cli.tables import print_table
from jaxdet.reports.page import in_words

_SHOWN = 5  # Images, and suspect labels.


def print_frame(frame: pd.DataFrame, title: str = "") -> None:
    headings = [str(frame.index.name or ""), *frame.columns]
    rows = ([*map(in_words, row, headings)] for row in frame.itertuples(name=None))
    print_table(headings, rows, title)


def _flat(intervals: pd.DataFrame, prefix: str) -> dict[str, float]:
    return {f"{prefix}/{key}/{end}": x for (key, end), x in intervals.stack().items()}


def print_errors(analysis: Analysis) -> dict[str, float]:
    """Gives the figures for `--json`."""
    at, classes = f"threshold {analysis.threshold:g}", analysis.classes
    # The titles state the threshold, so its column is left out.
    errors = analysis.errors.drop(columns=["meaning", "threshold"])
    images = analysis.images.head(_SHOWN).set_index("file").drop(columns="threshold")
    suspects = analysis.suspects.head(_SHOWN).set_index("file").drop(columns=["box", "threshold"])
    print_frame(analysis.intervals, "95% intervals, over draws of the images")
    print_frame(errors, f"AP50 lost to each error, and their counts at {at}")
    print_frame(
        classes.drop(columns="threshold"), f"Classes at {at}, and at the threshold with the best F1"
    )
    print_frame(analysis.confusion(8), f"Labels down and detections across, at {at}")
    print_frame(images, f"The worst images, at {at}")
    print_frame(suspects, f"Likely mistakes in the labels, at {at}: {len(analysis.suspects)}")
    best = classes.dropna(subset="best threshold")
    return (
        _flat(analysis.intervals[["low", "high"]], "interval")
        | {f"errors/{kind}": lost for kind, lost in analysis.errors["AP50 lost"].items()}
        | {f"best_threshold/{name}": x for name, x in best["best threshold"].items()}
        | {f"best_F1/{name}": x for name, x in best["best F1"].items()}
    )


def print_difference(difference: pd.DataFrame, rival: str) -> dict[str, float]:
    print_frame(difference, f"These scores less those of {rival}, with paired 95% intervals")
    return _flat(difference, "difference")
