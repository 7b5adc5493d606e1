"""Averaging the detections of several views of one image: mirrored, and at other sizes."""

import collections
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from ml_collections import ConfigDict

from jaxdet.data.augment.geometric import mirrored_labels
from jaxdet.data.geometry import cut_masks
from jaxdet.evaluation.crowded import near_pairs
from jaxdet.structs import Instances

_SAME = 0.55  # The IoU from which two views' boxes are taken for one object.


def unmirrored(found: Instances, width: int, config: ConfigDict) -> Instances:
    """From the mirror image back. Classes change places as they do in the config's `flip`."""
    flip: Any = next((part for part in config.data.augment if part["name"] == "flip"), {})
    names = () if config.model.get("proposals_only") else config.data.class_names
    swap = flip.get("swap", ()) if names else ()
    table = mirrored_labels(names or ("",), swap, flip.get("swap_sides", True))
    boxes = found.boxes[:, [2, 1, 0, 3]]
    boxes[:, ::2] = width - boxes[:, ::2]
    masks = None if found.masks is None else np.flip(found.masks, 2)
    return found.replace(boxes=boxes, labels=table[found.labels], masks=masks)


def _leaders(found: Instances, owners: list[int]) -> np.ndarray:
    """For each row, the best row of its object. Rows come best first; `owners` are their views."""
    first, second, ious = near_pairs(found.boxes, found.boxes, _SAME)
    alike = (first < second) & (found.labels[first] == found.labels[second])
    offers = collections.defaultdict(list)  # The worse rows near each, nearest first.
    for a, b in np.column_stack([first, second])[alike][np.argsort(-ious[alike])].tolist():
        offers[a].append(b)
    leader = list(range(len(owners)))
    for row in sorted(offers):
        if leader[row] != row:
            continue
        heard = {owners[row]}
        for other in offers[row]:
            if leader[other] == other and owners[other] not in heard:
                leader[other] = row
                heard.add(owners[other])
    return np.array(leader, int)


def fuse(views: Sequence[Instances]) -> Instances:
    """Weighted box fusion (Solovyev et al., 2021), with one box at most from each view.

    Boxes and masks are averaged by score. A view that lacks the object gives it a score of 0.
    """
    found = Instances.joined(views)
    order = np.argsort(-found.scores, kind="stable")
    owners = np.repeat(np.arange(len(views)), [len(view.labels) for view in views])[order].tolist()
    found = found.take(order)
    leaders, group = np.unique(_leaders(found, owners), return_inverse=True)
    total = np.bincount(group, found.scores).astype(np.float32)
    shares = found.scores / total[group]

    def mean(values: np.ndarray) -> np.ndarray:
        result = np.zeros((len(leaders), *values.shape[1:]), np.float32)
        np.add.at(result, group, (values.T * shares).T)
        return result

    fused = found.take(leaders).replace(boxes=mean(found.boxes), scores=total / len(views))
    if found.masks is not None:
        moved = cut_masks(found.masks, found.boxes, fused.boxes[group], cv2.BORDER_CONSTANT)
        fused = fused.replace(masks=mean(moved))
    return fused.take(np.argsort(-fused.scores, kind="stable"))
