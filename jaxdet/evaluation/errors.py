"""The AP50 that each kind of error costs, and the errors that may be the labels' own."""

from typing import NamedTuple

import numpy as np

from jaxdet.evaluation.coco import precisions
from jaxdet.evaluation.verdicts import Kind, Verdicts, by_class

ERRORS = tuple(kind for kind in Kind if kind != Kind.TRUE)
_RECALLS = np.arange(101) / 100  # TIDE's. Some of COCO's are a rounding higher.


def _mean_ap(labels: np.ndarray, hits: np.ndarray, objects: np.ndarray) -> float:
    """As in TIDE, and unlike COCO, a class with detections and no object counts, as 0."""
    each = [
        precisions(hits[rows], count, _RECALLS).mean() if count else 0.0
        for rows, count in zip(by_class(labels, len(objects)), objects, strict=True)
        if count or len(rows)
    ]
    return float(np.mean(each)) if each else 0.0


def _mendable(verdicts: Verdicts) -> np.ndarray:
    """For each unfound object, the best detection that a class or a box parts from it."""
    rows = verdicts.detections
    near = np.flatnonzero(np.isin(rows["kind"], (Kind.CLASS, Kind.LOCALISATION)))
    near = near[verdicts.objects["detection"][rows["object"][near]] < 0]
    return near[np.unique(rows["object"][near], return_index=True)[1]]


def missed(verdicts: Verdicts, threshold: float = -np.inf) -> np.ndarray:
    """Which objects have no detection of that score or more, not even of a wrong class or box."""
    rows, result = verdicts.detections, np.ones(len(verdicts.objects), bool)
    meant = np.isin(rows["kind"], (Kind.TRUE, Kind.CLASS, Kind.LOCALISATION))
    result[rows["object"][meant & (rows["score"] >= threshold)]] = False
    return result


def costs(verdicts: Verdicts) -> dict[Kind, float]:
    """What AP50 would gain if all the errors of one kind were mended, and no others.

    A wrong class or box is put right where its object is still free, and every other wrong
    detection is dropped. A missed object is taken out of the labels.
    """
    rows, counts, mendable = verdicts.detections, verdicts.object_counts(), _mendable(verdicts)
    hits = rows["hits"][:, 0]
    counted = hits | (rows["in_region"] <= 0.5)  # COCO would excuse one that is just half inside.
    now = _mean_ap(rows["label"][counted], hits[counted], counts)

    def mended(kind: Kind) -> float:
        kept, labels, right = counted & (rows["kind"] != kind), rows["label"].copy(), hits.copy()
        own = mendable[rows["kind"][mendable] == kind]
        kept[own], right[own] = True, True
        labels[own] = verdicts.objects["label"][rows["object"][own]]
        gone = verdicts.objects["label"][missed(verdicts) & (kind == Kind.MISSED)]
        return _mean_ap(
            labels[kept], right[kept], counts - np.bincount(gone, minlength=len(counts))
        )

    return {kind: max(mended(kind) - now, 0.0) for kind in ERRORS}


class Suspect(NamedTuple):
    doubt: str
    detection: np.void
    object: np.void | None


_DOUBTS = {
    Kind.BACKGROUND: "no label",
    Kind.BOTH: "no label",
    Kind.CLASS: "another class",
    Kind.LOCALISATION: "another box",
}


def suspects(verdicts: Verdicts, threshold: float) -> list[Suspect]:
    """Wrong detections that score as high as their class's true ones do on average, best first.

    The bar is that of confident learning (Northcutt et al., 2021), and no lower than `threshold`.
    """
    rows, objects = verdicts.detections, verdicts.objects
    true = rows[rows["hits"][:, 0]]
    sums, counts = (np.bincount(true["label"], w, verdicts.classes) for w in (true["score"], None))
    overall = true["score"].mean() if len(true) else 1.0
    bars = np.where(counts > 0, sums / np.maximum(counts, 1), overall).clip(threshold)
    sure = rows["counts"][:, 0] & (rows["score"] >= bars[rows["label"]])
    found = []
    for index in np.flatnonzero(sure & np.isin(rows["kind"], [*_DOUBTS])).tolist():
        row, doubt = rows[index], _DOUBTS[rows["kind"][index]]
        own = None if doubt == "no label" else objects[row["object"]]
        if own is not None and 0 <= own["detection"] < index:  # A surer one bears that label out,
            if row["kind"] == Kind.CLASS:
                continue
            doubt, own = "no label", None  # so this one is beside it.
        found.append(Suspect(doubt, row, own))
    return found
