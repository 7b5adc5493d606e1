"""Why a detector loses AP on a split, as tables and pictures. It judges boxes, not masks."""

import collections
import functools
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from ml_collections import ConfigDict

from jaxdet.config import complete
from jaxdet.conventions import detection_limit
from jaxdet.data.composing import AGNOSTIC
from jaxdet.data.dataset import Dataset
from jaxdet.data.results import read_results
from jaxdet.errors import UserError
from jaxdet.evaluation import bootstrap, errors, thresholds, verdicts
from jaxdet.evaluation.errors import Suspect
from jaxdet.evaluation.verdicts import Kind
from jaxdet.inference import Model
from jaxdet.structs import Instances
from jaxdet.viz import scores as charts
from jaxdet.viz.drawing import close_up, draw, sheet
from jaxdet.viz.pictures import Picture

MEANINGS = {
    Kind.CLASS: "on an object of another class",
    Kind.LOCALISATION: "the right class, at an IoU from 0.1 to 0.5",
    Kind.BOTH: "another class, at an IoU from 0.1 to 0.5",
    Kind.DUPLICATE: "on an object that a better detection has",
    Kind.BACKGROUND: "on no object",
    Kind.MISSED: "an object that no detection is meant for",
}
# What a picture of mistakes shows, in which colours.
_RIGHT, _WRONG, _UNFOUND = (80, 220, 120), (255, 90, 90), (255, 215, 60)
LEGEND = "Green: found. Red: a wrong detection. Yellow: a labelled object that was not found."
_NOTHING = "(nothing)"


def analyse(
    source: Model | str | os.PathLike[str], dataset: Dataset, threshold: float | None = None
) -> "Analysis":
    """Of a model, or of a COCO results file. `threshold` defaults to `eval.threshold`."""
    if not isinstance(dataset, Dataset):
        raise UserError("analyse takes a dataset: give it jaxdet.open_dataset(path, split).")
    if isinstance(source, Model):
        dataset = source.for_scoring(dataset)
        return Analysis.of(source.config, dataset, source.evaluate(dataset).detections, threshold)
    dataset = dataset.for_scoring(dataset.class_names)
    found = read_results(Path(source).expanduser(), dataset).detections
    return Analysis.of(complete({}), dataset, found, threshold)


class Analysis:
    """Matches are at an IoU of 0.5. A table that depends on a threshold has it as a column.

    Attributes:
        threshold: The lowest score of a detection that counts as kept.
    """

    def __init__(
        self, dataset: Dataset, detections: Sequence[Instances], threshold: float, limit: int = 0
    ) -> None:
        self.dataset, self.threshold, self._names = dataset, threshold, dataset.class_names
        truths = [dataset.truth(index) for index in range(len(dataset))]
        limit = limit or detection_limit(dataset.most_objects())
        self._verdicts = verdicts.judge(truths, detections, len(self._names), limit)
        self._wrong, self._unfound = thresholds.mistakes(self._verdicts, threshold)
        self._curves = thresholds.curves(self._verdicts)

    @classmethod
    def of(
        cls,
        config: ConfigDict,
        dataset: Dataset,
        found: Sequence[Instances],
        threshold: float | None,
    ) -> "Analysis":
        """With the defaults of a config's `eval`."""
        if config.model.get("proposals_only"):  # They have no class.
            dataset = dataset.with_classes([AGNOSTIC], dict.fromkeys(dataset.class_names, AGNOSTIC))
        threshold = config.eval.threshold if threshold is None else threshold
        if not 0 <= threshold <= 1:
            raise UserError(f"The threshold is {threshold}. Give a score from 0 to 1.")
        return cls(dataset, found, threshold, config.eval.max_detections)

    def __repr__(self) -> str:
        return f"Analysis({len(self.dataset)} images, threshold {self.threshold:g})"

    @functools.cached_property
    def errors(self) -> pd.DataFrame:
        """`AP50 lost` is over all scores. `count` is of the mistakes made at the threshold."""
        costs, rows = errors.costs(self._verdicts), self._verdicts.detections
        counts = np.bincount(rows["kind"][self._wrong], minlength=len(Kind))
        counts[Kind.MISSED] = errors.missed(self._verdicts, self.threshold).sum()
        table = {
            kind.name.lower(): (cost, counts[kind], self.threshold, MEANINGS[kind])
            for kind, cost in costs.items()
        }
        columns = ["AP50 lost", "count", "threshold", "meaning"]
        return pd.DataFrame.from_dict(table, "index", columns=columns).rename_axis("error")

    @functools.cached_property
    def classes(self) -> pd.DataFrame:
        """Each class that has objects, then all together: at the threshold, and at the best one."""
        counts, rows = self._verdicts.object_counts(), self._verdicts.detections
        each = [(self._names[label], counts[label], c) for label, c in self._curves.items()]
        each.append(("(all)", counts.sum(), thresholds.Curve.of(rows, counts.sum())))
        table = [
            (name, count, *curve.at(self.threshold), curve.best().threshold, curve.best().f1)
            for name, count, curve in each
        ]
        columns = ["class", "objects", "threshold", "precision", "recall", "F1"]
        frame = pd.DataFrame(table, columns=[*columns, "best threshold", "best F1"])
        return frame.set_index("class")

    def confusion(self, most: int = 100) -> pd.DataFrame:
        """Labels down and detections across. Of many classes, the `most` with the most mistakes."""
        counts = thresholds.confusion(self._verdicts, self.threshold)
        trouble = collections.Counter[int]()
        for (true, found), count in counts.items():
            trouble.update(dict.fromkeys((true, found), count * (true != found)))
        del trouble[thresholds.NOTHING]
        labels = [*sorted(label for label, _ in trouble.most_common(most)), thresholds.NOTHING]
        names = [(*self._names, _NOTHING)[label] for label in labels]
        frame = pd.DataFrame([[counts[a, b] for b in labels] for a in labels], names, names)
        return frame.rename_axis(index="label", columns=f"detected at threshold {self.threshold:g}")

    @functools.cached_property
    def images(self) -> pd.DataFrame:
        """By their index in the dataset, with the most mistakes first."""
        rows, objects = self._verdicts.detections, self._verdicts.objects
        parts = dict(objects=objects, wrong=rows[self._wrong], unfound=objects[self._unfound])
        counts = {k: np.bincount(x["image"], minlength=len(self.dataset)) for k, x in parts.items()}
        files = [record.name for record in self.dataset.records]
        frame = pd.DataFrame({"file": files, **counts, "threshold": self.threshold})
        return frame.iloc[np.argsort(-counts["wrong"] - counts["unfound"], kind="stable")]

    @functools.cached_property
    def _suspects(self) -> list[Suspect]:
        return errors.suspects(self._verdicts, self.threshold)

    @functools.cached_property
    def suspects(self) -> pd.DataFrame:
        """Likely mistakes in the labels: where the detector is surest, and yet counted wrong."""
        table = [
            (
                self.dataset.records[row["image"]].name,
                doubt,
                "" if own is None else self._names[own["label"]],
                self._names[row["label"]],
                float(row["score"]),
                self.threshold,
                row["box"].round().astype(int).tolist(),
            )
            for doubt, row, own in self._suspects
        ]
        columns = ["file", "doubt", "labelled", "detected", "score", "threshold", "box"]
        return pd.DataFrame(table, columns=columns)

    @functools.cached_property
    def _resampled(self) -> dict[str, np.ndarray]:
        return bootstrap.resampled(self._verdicts)

    @property
    def intervals(self) -> pd.DataFrame:
        """COCO's AP and AP50, with their 95% intervals over draws of the images."""
        return _intervals(self._resampled)

    def against(self, other: "Analysis") -> pd.DataFrame:
        """These scores less another's, with 95% intervals. Both are scored on the same draws."""
        if self._subjects() != other._subjects():
            raise UserError("Two results are compared only on the same images and classes.")
        return _intervals({k: x - other._resampled[k] for k, x in self._resampled.items()})

    def _subjects(self) -> tuple[list[str], set[str]]:
        return [r.name for r in self.dataset.records], {self._names[k] for k in self._curves}

    def plot_errors(self) -> Picture:
        return charts.bars("AP50 lost to each error", dict(self.errors["AP50 lost"]), "AP50")

    def _by_size(self) -> list[tuple[str, thresholds.Curve]]:
        """The commonest class first. Its number tells it apart where the font lacks its script."""
        counts = self._verdicts.object_counts()
        labels = sorted(self._curves, key=lambda label: -counts[label])[: 20 * charts.MOST_LINES]
        return [(f"#{label} {self._names[label]}", self._curves[label]) for label in labels]

    def plot_precision(self) -> Picture:
        series = {name: (curve.recall, curve.precision) for name, curve in self._by_size()}
        axes = dict(xlabel="Recall", ylabel="Precision", xlim=(0, 1.02), ylim=(0, 1.02))
        return charts.lines("Precision and recall at IoU 0.5", series, **axes)

    def plot_f1(self) -> Picture:
        series = {name: (curve.thresholds, curve.f1) for name, curve in self._by_size()}
        axes = dict(xlabel="Threshold", ylabel="F1", xlim=(0, 1), ylim=(0, 1.02))
        return charts.lines("F1 by threshold", series, **axes)

    def mistakes_in(self, index: int) -> np.ndarray:
        """An image, drawn on as `LEGEND` says."""
        rows, objects = self._verdicts.detections, self._verdicts.objects
        is_right = rows["hits"][:, 0] & (rows["score"] >= self.threshold)
        everywhere = rows[self._wrong], objects[self._unfound], rows[is_right]
        wrong, unfound, right = parts = [x[x["image"] == index] for x in everywhere]
        captions = [f"{self._names[x['label']]} {x['score']:.2f}" for x in wrong]
        captions += [self._names[x["label"]] for x in unfound] + [""] * len(right)
        colors = np.repeat([_WRONG, _UNFOUND, _RIGHT], [*map(len, parts)], 0).tolist()
        boxes = Instances.of(np.concatenate([x["box"] for x in parts]), range(len(captions)))
        return draw(self.dataset.records[index].pixels(), boxes, captions, (560, 720), colors)

    def suspect(self, rank: int) -> np.ndarray:
        """A close look at a row of `suspects`: the detection in red, and the labels in yellow."""
        _, row, _ = self._suspects[rank]
        truth = self.dataset.truth(row["image"])
        captions = [f"{self._names[row['label']]} {row['score']:.2f}"]
        captions += [(*self._names, "")[label] for label in truth.labels]
        boxes = Instances.of(np.vstack([row["box"], truth.boxes]), range(len(captions)))
        image, boxes = close_up(self.dataset.records[row["image"]].pixels(), boxes, row["box"])
        return draw(image, boxes, captions, (440, 440), [_WRONG] + [_UNFOUND] * len(truth.labels))

    def show_worst(self, count: int = 4) -> Picture:
        return Picture.of(sheet([*map(self.mistakes_in, self.images.index[:count])], columns=2))

    def show_suspects(self, count: int = 8) -> Picture:
        if not self._suspects:
            raise UserError("No label is suspect.")
        return Picture.of(sheet([*map(self.suspect, self.suspects.index[:count])], columns=4))


def _intervals(scores: dict[str, np.ndarray]) -> pd.DataFrame:
    return pd.DataFrame([*map(bootstrap.interval, scores.values())], [*scores])
