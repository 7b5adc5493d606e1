"""A sweep's result: its settings, ranked by their mean over seeds, as a table and a plot."""

import collections
import statistics
from typing import Any, NamedTuple

import pandas as pd

from jaxdet.sweeps.folder import Outcome, SweepFolder
from jaxdet.sweeps.trials import Trial, identity, in_words, short_names, varying
from jaxdet.training.durable import replace_file
from jaxdet.training.journal import read_scores
from jaxdet.training.stopping import criterion
from jaxdet.viz import scores as charts

_BESIDE = ("AP50", "mask/AP")  # Figures that are shown too, where the trials have them.


class Setting(NamedTuple):
    """The trials that differ only in their seeds."""

    words: dict[str, str]  # What tells it from the others, by field.
    outcomes: list[Outcome]

    @property
    def label(self) -> str:
        words = (x if key == "name" else f"{key}={x}" for key, x in self.words.items() if x)
        return ", ".join(words) or "base"

    @property
    def scored(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.step]

    @property
    def best(self) -> Trial | None:
        return max(self.scored, key=lambda o: o.score).trial if self.scored else None

    @property
    def scores(self) -> list[float]:
        return [outcome.score for outcome in self.scored]

    @property
    def merit(self) -> tuple[bool, bool, float]:
        """A mean over the seeds that survived would flatter a setting, so it ranks after others."""
        is_sound = not any(outcome.status in ("diverged", "pruned") for outcome in self.outcomes)
        return bool(self.scores), is_sound, statistics.fmean(self.scores or [0])


def ranked(folder: SweepFolder) -> list[Setting]:
    """Best first. A tie keeps the sweep's order."""
    groups, unseeded = collections.defaultdict(list), {}
    for outcome in folder.outcomes():
        fields = {path: x for path, x in outcome.trial.fields.items() if path != "seed"}
        groups[identity(fields)].append(outcome)
        unseeded[identity(fields)] = fields
    labels = short_names(varying([*unseeded.values()]))
    settings = [
        Setting({label: in_words(unseeded[key].get(p, "")) for p, label in labels.items()}, group)
        for key, group in groups.items()
    ]
    # A run may be made longer, and with `--trial` only some are.
    lengths = [sorted({o.length for o in setting.outcomes} - {0}) for setting in settings]
    if len({n for own in lengths for n in own}) > 1 and "train.steps" not in labels:
        for setting, own in zip(settings, lengths, strict=True):
            setting.words["train.steps"] = ", ".join(map(str, own))
    return sorted(settings, key=lambda setting: setting.merit, reverse=True)


def metric_of(folder: SweepFolder, settings: list[Setting]) -> str:
    """Such as `val/AP`."""
    runs = (folder.workdir(o.trial) for setting in settings for o in setting.outcomes if o.history)
    return next(("/".join(criterion(run.read_config())) for run in runs), "score")


def table(folder: SweepFolder, settings: list[Setting]) -> pd.DataFrame:
    """`std` is the sample's, over seeds."""
    metric = metric_of(folder, settings)

    def figures(outcome: Outcome) -> dict[str, float]:
        run, step = folder.workdir(outcome.trial), outcome.step or 0
        split, figure = criterion(run.read_config())
        scores, prefix = read_scores(run, step, split), metric.removesuffix(figure)
        beside = {prefix + key: scores[key] for key in _BESIDE if key in scores}
        return {metric: outcome.score} | beside

    def row(rank: int, setting: Setting) -> dict[str, Any]:
        scores = pd.DataFrame([*map(figures, setting.scored)] or {metric: []}, dtype=float)
        counts = collections.Counter(outcome.status for outcome in setting.outcomes)
        return (
            {"rank": rank, **setting.words, "seeds": len(scores)}
            | {f"{k} {kind}": scores[k].agg(kind) for k in scores for kind in ("mean", "std")}
            | {"status": ", ".join(f"{count} {status}" for status, count in counts.items())}
            | {"best trial": setting.best.name if setting.best else ""}
        )

    frame = pd.DataFrame([row(*pair) for pair in enumerate(settings, 1)])
    last = ["status", "best trial"]
    return frame[[*frame.columns.drop(last), *last]]


def series(settings: list[Setting]) -> list[charts.Series]:
    return [
        charts.Series(setting.label, setting.scores, [o.history for o in setting.outcomes])
        for setting in settings
    ]


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula. A negative number is left alone."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("=", "+", "-", "@")):
        return cell
    return f"'{cell}" if pd.isna(pd.to_numeric(cell, errors="coerce")) else cell


def publish(folder: SweepFolder) -> pd.DataFrame:
    """Write `results.csv` and `results.png`, as the trials stand."""
    with folder.locked():
        frame = table(folder, settings := ranked(folder))
        cells = frame.map(_inert).rename(columns=_inert)
        replace_file(folder.table, cells.to_csv(index=False, float_format="%.6g"))
        folder.plot.write_bytes(charts.ranking(series(settings), metric_of(folder, settings)))
    return frame
