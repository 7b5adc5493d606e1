"""What `check` tells of a YOLO config: its layers, and the anchors that its data suggests."""

from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from jaxdet.data import canvases
from jaxdet.detectors.yolo.network import Described, describe
from jaxdet.ops.anchors import kmeans_anchors, shape_ious

_SAMPLE = 20_000  # Boxes.


class Clusters(NamedTuple):
    """Pairs are widths and heights in pixels, and IoUs are of each box with its likest anchor."""

    now: np.ndarray
    ious: dict[str, np.ndarray]  # For the anchors of `now`, and for those of `k-means`.
    overrides: dict[str, str]  # Those that set the latter, in the form of a cfg's `anchors=`.


def layers_of(config: ConfigDict, classes: int) -> list[Described]:
    return describe(config.model, canvases.extent(config.data), classes)


def cluster(boxes: np.ndarray, config: ConfigDict, layers: list[Described]) -> Clusters | None:
    """As many anchors as the config has now, smallest first, each in its head's own unit."""
    units, canvas = {}, np.array(canvases.extent(config.data)[::-1])
    for index, layer in enumerate(config.model.layers):
        if layer["name"] == "region":  # Its anchors are in cells.
            units[index] = canvas / layers[index].input[1::-1]
        elif layer["name"] == "yolo":
            units[index] = np.ones(2)
    if not units:
        return None
    rng, overrides = np.random.default_rng(config.seed), {}
    sizes = rng.permutation(boxes[:, 2:] - boxes[:, :2])[:_SAMPLE]
    own = {i: np.multiply(config.model.layers[i]["anchors"], unit) for i, unit in units.items()}
    by_count = {count: kmeans_anchors(sizes, count, rng) for count in {*map(len, own.values())}}
    for index, unit in units.items():
        sides = (by_count[len(own[index])] / unit).ravel()
        digits = 2 if config.model.layers[index]["name"] == "region" else 0
        texts = (f"{max(side, 0.1**digits):.{digits}f}" for side in sides)
        overrides[f"model.layers.{index}.anchors"] = ",".join(texts)
    now, better = (np.concatenate([*shapes.values()]) for shapes in (own, by_count))
    ious = {"now": shape_ious(sizes, now).max(1), "k-means": shape_ious(sizes, better).max(1)}
    return Clusters(np.unique(now, axis=0), ious, overrides)
