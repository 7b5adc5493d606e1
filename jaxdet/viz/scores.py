"""Charts of what training and scoring measured."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxdet.viz.pictures import Picture
from jaxdet.viz.plots import chart

MOST_LINES = 10  # As many as there are colours.
_MOST_SETTINGS, _MOST_POINTS = 30, 2000


class Series(NamedTuple):
    """One setting of a sweep."""

    label: str
    scores: Sequence[float]  # One for each seed that has any.
    histories: Sequence[Mapping[int, float]]


def _cut(label: str, length: int) -> str:
    return label if len(label) <= length else f"{label[: length - 1]}…"


def lines(title: str, series: Mapping[str, tuple[ArrayLike, ArrayLike]], **axes_: Any) -> Picture:
    """The first `MOST_LINES` have a colour and a name. `axes_` are as in `Axes.set`."""
    columns = 2 if max(map(len, series), default=0) > 12 else 4
    height = 3.3 + 0.2 * math.ceil(min(len(series), MOST_LINES) / columns)
    with chart(file := io.BytesIO(), title, 5.2, height, columns) as axes:
        for place, (name, pair) in enumerate(series.items()):
            x, y = (np.asarray(values) for values in pair)
            kept = np.linspace(0, len(x) - 1, min(len(x), _MOST_POINTS)).round().astype(int)
            plain: Any = dict(color="0.8", linewidth=0.6, zorder=1)
            # Matplotlib leaves a name that starts with an underscore out of the legend.
            named = dict(
                label=f" {_cut(name, 28)}", marker="o" if len(x) < 12 else None, markersize=4
            )
            axes.plot(x[kept], y[kept], **(named if place < MOST_LINES else plain))
        axes.set(**axes_)
        axes.grid()
    return Picture(file.getvalue())


def bars(title: str, values: Mapping[str, float], xlabel: str) -> Picture:
    with chart(file := io.BytesIO(), title, 5.2, 3.3) as axes:
        axes.bar_label(axes.barh([*values], [*values.values()]), fmt="%.3f", padding=3)
        axes.set(xlabel=xlabel, xlim=(0, 1.2 * max(*values.values(), 0.01)))
        axes.invert_yaxis()
    return Picture(file.getvalue())


def ranking(settings: Sequence[Series], metric: str) -> Picture:
    """Best first: each seed as a dot, and their mean and standard deviation."""
    shown = settings[:_MOST_SETTINGS]
    title = f"{metric} by setting"
    if len(shown) < len(settings):
        title += f": the best {len(shown)}"
    with chart(file := io.BytesIO(), title, 6.5, 1.5 + 0.45 * len(shown)) as axes:
        for row, (label, scores, _) in enumerate(shown):
            # Above its row, since a long name at the side would leave no room for the scores.
            text = _cut(f"{row + 1}. {label}", 80) + ("" if scores else ": no score")
            axes.text(0.01, row - 0.22, text, transform=axes.get_yaxis_transform(), fontsize=9)
            if scores:
                spread, color = np.std(scores, ddof=1) if scores[1:] else 0, f"C{row}"
                axes.errorbar(
                    np.mean(scores), row, xerr=spread, fmt="|", color=color, markersize=11
                )
                axes.scatter(
                    scores, [row] * len(scores), s=22, color=color, alpha=0.6, linewidths=0
                )
        axes.set(yticks=[], ylim=(len(shown) - 0.6, -0.7))
        axes.set_xlabel("Dots are seeds; the bar is their mean and standard deviation")
        axes.grid(axis="x")
    return Picture(file.getvalue())


def progress(settings: Sequence[Series], metric: str) -> Picture:
    """Each setting's score by step: the mean of the seeds that were scored there."""
    series = {}
    for rank, (label, _, histories) in enumerate(settings, 1):
        steps = sorted({step for history in histories for step in history})
        means = [np.mean([h[step] for h in histories if step in h]) for step in steps]
        series[f"{rank}. {label}"] = steps, means
    return lines(f"{metric}, mean over seeds", series, xlabel="Step")
