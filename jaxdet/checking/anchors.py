"""How well a config's anchors suit its data, and which settings would suit it better."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from jaxdet.data.loader import padded_count
from jaxdet.ops.anchors import ANCHORS, Size
from jaxdet.ops.matching import MATCHERS

_SAMPLE = 5000  # Boxes.
_WORTHWHILE = 0.02  # A gain in merit.


class Fit(NamedTuple):
    changes: dict[str, Any]  # To `model.anchors`.
    anchors: int
    ious: np.ndarray  # Of each box with its best anchor.

    def missed(self, threshold: float) -> float:
        return float((self.ious < threshold).mean())


class Report(NamedTuple):
    threshold: float  # The IoU at which the matcher takes an anchor, or 0.5 where it has none.
    now: Fit
    shapes: np.ndarray  # `[k, 2]`: the anchors' widths and heights.
    unmatched: float  # The share of boxes to which the matcher itself gives no anchor.
    better: list[Fit]  # The best with no more anchors than now, then the best of all.

    @property
    def suggestions(self) -> dict[str, Fit]:
        """By the names that the table and the chart share."""
        return {f"suggestion {number}": fit for number, fit in enumerate(self.better, 1)}


def best_ious(boxes: np.ndarray, levels: Sequence[np.ndarray]) -> np.ndarray:
    """Of all the anchors of one shape on a grid, the nearest to a box overlaps it most."""
    best, centres = np.zeros(len(boxes)), (boxes[:, :2] + boxes[:, 2:]) / 2
    for level in levels:
        xs, ys = level[0, :, 0, ::2].mean(-1), level[:, 0, 0, 1::2].mean(-1)
        column = np.searchsorted((xs[1:] + xs[:-1]) / 2, centres[:, 0])
        row = np.searchsorted((ys[1:] + ys[:-1]) / 2, centres[:, 1])
        (x1, y1, x2, y2), (left, top, right, bottom) = level[row, column].T, boxes.T
        shared = (np.minimum(x2, right) - np.maximum(x1, left)).clip(0)
        shared *= (np.minimum(y2, bottom) - np.maximum(y1, top)).clip(0)
        union = (x2 - x1) * (y2 - y1) + (right - left) * (bottom - top) - shared
        best = np.maximum(best, (shared / union).max(0))
    return best


def examine(
    boxes: np.ndarray, views: np.ndarray, config: ConfigDict, grids: list[Size], strides: list[int]
) -> Report:
    """On a seeded sample of the boxes. `views` says which of them share an image."""
    rng, section = np.random.default_rng(config.seed), config.model.anchors.to_dict()
    sample = rng.permutation(boxes)[:_SAMPLE]

    def levels(changes: dict[str, Any]) -> list[np.ndarray]:
        return ANCHORS.bind(section | changes)(grids, strides, config.data.size)

    def fit(changes: dict[str, Any]) -> Fit:
        anchors = levels(changes)
        return Fit(changes, sum(level.size for level in anchors) // 4, best_ious(sample, anchors))

    now = fit({})
    tried = [fit(changes) for changes in _proposals(section, sample, config.data.size, strides)]
    threshold = config.model.matcher.get("positive") or 0.5
    better = _better(now, tried, threshold)
    own = levels({})
    cells = np.concatenate([level[0, 0] for level in own])
    flat = np.concatenate([level.reshape(-1, 4) for level in own])
    unmatched = _unmatched(boxes, views, flat, config.model.matcher, rng)
    return Report(threshold, now, cells[:, 2:] - cells[:, :2], unmatched, better)


def _better(now: Fit, tried: list[Fit], threshold: float) -> list[Fit]:
    """The best with no more anchors than now, then the best of all, if each is worth a change."""

    def merit(other: Fit) -> float:
        """The mean IoU less the share missed. No gain in the first makes up for missing more."""
        missed = other.missed(threshold)
        return other.ious.mean() - missed if missed <= now.missed(threshold) else -np.inf

    better: list[Fit] = []
    for most in (now.anchors, np.inf):
        bar = merit(better[-1] if better else now) + _WORTHWHILE
        if good := [other for other in tried if other.anchors <= most and merit(other) > bar]:
            top = max(map(merit, good))  # Of those about as good, the smallest.
            near = [other for other in good if merit(other) > top - _WORTHWHILE / 2]
            better.append(min(near, key=lambda other: (other.anchors, -merit(other))))
    return better


def _unmatched(
    boxes: np.ndarray,
    views: np.ndarray,
    anchors: np.ndarray,
    section: ConfigDict,
    rng: np.random.Generator,
) -> float:
    """Whole images at a time, since neighbours compete for anchors."""
    matcher, order = jax.jit(MATCHERS.bind(section)), np.argsort(views, kind="stable")
    groups = np.split(order, 1 + np.flatnonzero(np.diff(views[order])))
    counts, seen, matched = np.unique([*map(len, groups)]), 0, 0
    for group in (groups[index] for index in rng.permutation(len(groups))[:300]):
        count = padded_count(len(group), counts)
        padded = np.pad(boxes[group], [(0, count - len(group)), (0, 0)])
        match = np.asarray(matcher(padded, anchors, np.arange(count) < len(group)))
        seen, matched = seen + len(group), matched + len(np.unique(match[match >= 0]))
        if seen >= _SAMPLE:
            break
    return 1 - matched / seen


def _rounded(values: np.ndarray) -> tuple[float, ...]:
    """To two figures, as a person would write them in a config."""
    return tuple(float(f"{value:.2g}") for value in values)


def _typical(values: np.ndarray, count: int) -> tuple[float, ...]:
    """The middle of each of `count` equal shares."""
    middles = np.quantile(values, (np.arange(count) + 0.5) / count)
    return tuple(dict.fromkeys(_rounded(middles)))


def _proposals(
    section: dict[str, Any], boxes: np.ndarray, size: Size, strides: list[int]
) -> Iterator[dict[str, Any]]:
    """Settings of the same generator that are worth a try. A user's own generator has none."""
    width, height = (boxes[:, 2:] - boxes[:, :2]).T
    sides = np.sqrt(width * height)
    sizes: list[dict[str, Any]] = []
    scales = _rounded(np.geomspace(0.5, 16, 21))
    if section["name"] == "rounded":
        sizes = [dict(sizes=tuple((round(s * step),) for step in strides)) for s in scales]
    elif section["name"] == "multiscale":
        sizes = [
            dict(scale=s, scales_per_octave=n) for s, n in itertools.product(scales, (1, 2, 3))
        ]
    elif section["name"] == "grid":
        shares = sides / np.sqrt(np.prod(section["base_size"]))
        sizes = [dict(scales=_typical(shares, len(section["scales"]) + n)) for n in (0, 2)]
    elif section["name"] == "ssd":
        shares = sides / min(size) / np.sqrt(np.prod(section["base_size"]))
        lows, highs = np.quantile(shares, [(0, 0.02, 0.1), (0.9, 0.98, 1)])
        ladders = (np.geomspace(*ends, len(strides) + 1) for ends in itertools.product(lows, highs))
        sizes = [dict(scales=_rounded(steps)) for steps in ladders]
    ratios = [{}, *(dict(aspect_ratios=_typical(width / height, count)) for count in (1, 3, 5))]
    return (a | b for a, b in itertools.product(sizes, ratios))
