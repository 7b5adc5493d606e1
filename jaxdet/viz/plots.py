"""The style of all charts, and those of a dataset, as PNG files."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

_STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.axisbelow": True,
    "figure.dpi": 120,
    "grid.color": "0.9",
    "legend.frameon": False,
    "text.parse_math": False,  # A class may be called `$5`.
}
_MOST_BARS = 40


@contextlib.contextmanager
def chart(
    file: io.BytesIO, title: str, width: float, height: float, columns: int = 4
) -> Iterator[Axes]:
    with mpl.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((width, height), layout="constrained")
        yield (axes := figure.add_subplot(title=title))
        if axes.get_legend_handles_labels()[0]:
            figure.legend(loc="outside lower center", ncols=columns)
        figure.savefig(file, format="png")


def class_bars(counts: Mapping[str, np.ndarray], class_names: Sequence[str]) -> bytes:
    """Of many classes, the commonest and the rarest that occur."""
    total, title = sum(counts.values(), np.zeros(len(class_names))), "Boxes per class and split"
    shown = np.argsort(-total, kind="stable")
    if len(shown) > _MOST_BARS:
        shown, half = shown[total[shown] > 0], _MOST_BARS // 2
        if len(shown) > _MOST_BARS:
            title += f": the {half} commonest and the {half} rarest of {len(shown):,}"
            shown = np.concatenate([shown[:half], shown[-half:]])
    height = 1.5 + len(shown) * (0.1 + 0.1 * len(counts))
    with chart(file := io.BytesIO(), title, 8, height) as axes:
        step = 0.8 / len(counts)
        for place, (split, boxes) in enumerate(counts.items()):
            rows = np.arange(len(shown)) - 0.4 + step * (place + 0.5)
            bars = axes.barh(rows, boxes[shown], step, label=split)
            axes.bar_label(bars, [f"{count:,}" for count in boxes[shown]], padding=2, fontsize=7)
        # The number tells apart names in a script that the font lacks.
        axes.set_yticks(
            range(len(shown)), [f"{class_names[label][:30]}  #{label}" for label in shown]
        )
        axes.set(ylim=(len(shown) - 0.5, -0.5), xlabel="Boxes")
        axes.margins(x=0.08)
        axes.locator_params("x", integer=True)
    return file.getvalue()


def box_sizes(boxes: np.ndarray, canvas: tuple[int, int], anchors: np.ndarray | None) -> bytes:
    """`anchors` are widths and heights."""
    sizes = np.random.default_rng(0).permutation(boxes[:, 2:] - boxes[:, :2])[:5000]
    title = f"Training boxes after resizing to {canvas[1]}x{canvas[0]}"
    with chart(file := io.BytesIO(), title, 6.5, 6.5) as axes:
        alpha = float(np.clip(300 / len(sizes), 0.15, 0.8))
        axes.scatter(sizes[:, 0], sizes[:, 1], s=12, alpha=alpha, linewidths=0, label="boxes")
        if anchors is not None:
            axes.scatter(anchors[:, 0], anchors[:, 1], marker="x", color="C3", label="anchors")
            sizes = np.vstack([sizes, anchors])
        ends = sizes.min() / 1.4, max(*canvas, sizes.max()) * 1.4
        axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends, aspect="equal")
        axes.set(xlabel="Width in pixels", ylabel="Height in pixels")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(LogLocator(2, numticks=16))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(NullFormatter())
        axes.minorticks_off()
        axes.grid()
    return file.getvalue()


def anchor_fits(fits: Mapping[str, np.ndarray], threshold: float) -> bytes:
    """Each set of anchors, by the IoUs of the boxes with their best ones. Lower is better."""
    with chart(file := io.BytesIO(), "Boxes with no anchor at an IoU", 6.5, 4.5) as axes:
        bars = np.linspace(0, 1, 201)
        for name, ious in fits.items():
            axes.plot(bars, np.searchsorted(np.sort(ious), bars) / len(ious), label=name)
        axes.axvline(threshold, color="0.5", linestyle=":")
        axes.set(xlim=(0, 1), ylim=(-0.01, 1.01), xlabel="IoU", ylabel="Share of boxes")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid()
    return file.getvalue()
