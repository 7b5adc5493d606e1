"""The tables and the chart, and the file that keeps what they show."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure as Canvas

from experiments.benchmarks.figures import Figure
from experiments.benchmarks.racing import Result, Side

_AHEAD, _SHORT = "#2a7f62", "#c0622b"


class Report:
    """What a folder holds already stays, unless it is measured again or is of another machine."""

    def __init__(self, folder: Path, machine: str, groups: Sequence[str]) -> None:
        self._folder, self._machine, self._groups = folder, machine, groups
        self._results, self._figures = list[Result](), list[Figure]()
        file = folder / "speed.json"
        if file.exists() and (stored := json.loads(file.read_text()))["machine"] == machine:
            for group, title, ours, peer, *rest in stored["results"]:
                self._results.append(Result(group, title, Side(*ours), Side(*peer), *rest))
            self._figures = [Figure(*row) for row in stored["figures"]]

    def forget(self, group: str) -> None:
        self._results = [result for result in self._results if result.group != group]
        self._figures = [figure for figure in self._figures if figure.group != group]

    def add(self, measured: Result | Figure) -> None:
        """The files are written anew, so that an interrupted run loses nothing."""
        rows: list = self._results if isinstance(measured, Result) else self._figures
        rows.append(measured)
        rows.sort(key=lambda row: self._groups.index(row.group))
        self._folder.mkdir(parents=True, exist_ok=True)
        stored = dict(machine=self._machine, results=self._results, figures=self._figures)
        (self._folder / "speed.json").write_text(json.dumps(stored))
        (self._folder / "speed.md").write_text(self.text())
        if races := [result for result in self._results if result.group != "growth"]:
            chart(races, self._machine).savefig(self._folder / "speed.png", dpi=110)

    def text(self) -> str:
        header = ["Work", "jaxdet", "Peer", "Its fastest way", "Speed ratio (quartiles)", "Target"]
        header += ["Compiling, s", "Peak memory, MiB"]
        has_shares = any(result.share_of_peak for result in self._results)
        races = [race_row(result)[: len(header) + has_shares] for result in self._results]
        tables = [
            _table(header + ["Share of peak FLOP/s"] * has_shares, races),
            _table(["Measure", "Figure", "Target"], [*map(figure_row, self._figures)]),
        ]
        return "\n\n".join([self._machine, *filter(None, tables)]) + "\n"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines: Iterable[Sequence[str]] = [header, ["---"] * len(header), *rows] if rows else []
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _digits(ratio: float) -> str:
    return f"{ratio:#.3g}".rstrip(".")


def _duration(side: Side) -> str:
    seconds = float(np.median(side.seconds))
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def race_row(result: Result) -> list[str]:
    (low, ratio, high), ours, peer = result.ratios(), result.ours, result.peer
    verdict = "" if result.target is None else "met" if ratio >= result.target else "missed"
    is_judged = result.target and ", training" in result.title  # No more memory than the peer.
    memory = "" if not is_judged else ", met" if ours.memory <= peer.memory else ", missed"
    return [
        result.title,
        _duration(ours),
        _duration(peer),
        peer.name,
        f"{_digits(ratio)} ({_digits(low)} to {_digits(high)})",
        verdict and f"{result.target:g}, {verdict}",
        f"{ours.compiling:.0f} / {peer.compiling:.0f}",
        f"{ours.memory >> 20:,} / {peer.memory >> 20:,}" + memory,
        f"{result.share_of_peak:.1%}" if result.share_of_peak else "",
    ]


def figure_row(figure: Figure) -> list[str]:
    unit = " s" if figure.unit == "s" else figure.unit
    verdict = "" if figure.limit is None else "met" if figure.value <= figure.limit else "missed"
    return [
        figure.title,
        f"{figure.value:.2f}{unit}",
        verdict and f"{figure.limit}{unit}, {verdict}",
    ]


def chart(results: Sequence[Result], machine: str) -> Canvas:
    """A bar for each race, from equal speed to its median, with its quartiles and its target."""
    canvas = Canvas(figsize=(10.5, 1.3 + 0.3 * len(results)), layout="constrained")
    axes, ratios = canvas.subplots(), np.array([result.ratios() for result in results])
    for row, (result, (low, ratio, high)) in enumerate(zip(results, ratios, strict=True)):
        axes.barh(row, ratio - 1, 0.6, 1, color=_AHEAD if ratio >= (result.target or 1) else _SHORT)
        axes.plot([low, high], [row, row], color="black", linewidth=1)
        if result.target:
            axes.plot(result.target, row, "|", color="black", markersize=14, markeredgewidth=2)
        end = max(high, result.target or 1, 1)
        axes.annotate(_digits(ratio), (end, row), (6, 0), textcoords="offset points", va="center")
    titles = [f"{result.title} ({result.peer.name.split()[0]})" for result in results]
    axes.set_yticks(range(len(results)), titles, fontsize=9)
    axes.set_xscale("log")
    ticks = [0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    most = max(ratios.max(), *(result.target or 1 for result in results))
    axes.set(xlim=(min(ratios.min(), 1) / 1.3, 1.8 * most), ylim=(len(results) - 0.5, -0.5))
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xlabel(
        "jaxdet's speed over the peer's\nGreen: it reaches the target (the tick), or else 1"
    )
    axes.spines[["top", "right"]].set_visible(False)
    canvas.suptitle(machine, fontsize=10)
    return canvas
