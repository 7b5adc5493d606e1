"""Error analysis and rankings, in the terminal."""

import pandas as pd

from jaxdet.analysis import Analysis
from jaxdet.cli.tables import plain_console, print_table
from jaxdet.reports.page import in_words

_SHOWN = 5  # Images, and suspect labels.


def print_frame(frame: pd.DataFrame, title: str = "") -> None:
    headings = [str(frame.index.name or ""), *frame.columns]
    rows = ([*map(in_words, row, headings)] for row in frame.itertuples(name=None))
    print_table(plain_console(), headings, rows, title)


def _flat(intervals: pd.DataFrame, prefix: str) -> dict[str, float]:
    return {f"{prefix}/{key}/{end}": x for (key, end), x in intervals.stack().items()}


def print_errors(analysis: Analysis) -> dict[str, float]:
    """Gives the figures for `--json`."""
    at, classes = f"threshold {analysis.threshold:g}", analysis.classes
    tables = {
        "95% intervals, over draws of the images": analysis.intervals,
        f"AP50 lost to each error, and their counts at {at}": analysis.errors.drop(
            columns="meaning"
        ),
        f"Classes at {at}, and at the threshold with the best F1": classes,
        f"Labels down and detections across, at {at}": analysis.confusion(8),
        f"The worst images, at {at}": analysis.images.head(_SHOWN).set_index("file"),
        f"Likely mistakes in the labels, at {at}: {len(analysis.suspects)}": (
            analysis.suspects.head(_SHOWN).set_index("file").drop(columns="box")
        ),
    }
    for title, frame in tables.items():
        # The title has the threshold. The columns of a confusion have a name, and are classes.
        print_frame(
            frame if frame.columns.name else frame.drop(columns="threshold", errors="ignore"), title
        )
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
