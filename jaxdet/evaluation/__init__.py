"""Scores of detections against ground truth. Nothing here knows a detector."""

import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from jaxdet.conventions import ANY_CLASS, detection_limit
from jaxdet.evaluation.coco import coco_scores, proposal_scores
from jaxdet.evaluation.voc import voc_scores
from jaxdet.structs import Instances

ProtocolName = Literal["coco", "voc", "voc07", "voc_weighted", "proposals"]


class Protocol(NamedTuple):
    prefix: str  # Of its keys.
    description: str
    score: Callable[..., dict[str, float]]
    figure: str = "AP"  # That by which one checkpoint is better than another.

    @property
    def headline(self) -> str:
        return self.prefix + self.figure


def protocol(name: ProtocolName, voc_iou: float = 0.5, limit: int = 100) -> Protocol:
    if name == "coco":
        description = (
            f"COCO: AP over IoU 0.50 to 0.95 at 101 recall points; at most {limit} detections per "
            "image and class; difficult objects count as crowds"
        )
        return Protocol("", description, functools.partial(coco_scores, limit=limit))
    if name == "proposals":
        description = (
            "Proposals: the share of objects, of any class, that an image's best boxes find; "
            "AR over IoU 0.50 to 0.95, and R50 at 0.50"
        )
        return Protocol("proposals/", description, proposal_scores, "AR100")
    how = {
        "voc": "mean over classes of the area under the precision curve",
        "voc07": "mean over classes of the precision at 11 recall points",
        "voc_weighted": "area under one precision curve for all classes",
    }[name]
    score = functools.partial(
        voc_scores,
        iou_threshold=voc_iou,
        eleven_point=name == "voc07",
        weighted=name == "voc_weighted",
    )
    description = f"Pascal VOC: IoU {voc_iou:g}; {how}; difficult objects ignored"
    return Protocol(f"{name}/", description, score)


def _by_class(truth: Instances, found: Instances) -> Instances:
    """A region that is ignored for any class becomes one for each class that was detected."""
    if not (general := truth.labels == ANY_CLASS).any():
        return truth
    regions = truth.take(general)
    copies = [
        regions.replace(labels=np.full_like(regions.labels, c)) for c in np.unique(found.labels)
    ]
    return Instances.joined([truth.take(~general), *copies])


def score(
    truths: Sequence[Instances],
    detections: Sequence[Instances],
    class_names: Sequence[str],
    protocols: Sequence[ProtocolName] = ("coco",),
    voc_iou: float = 0.5,
    limit: int = 0,
) -> dict[str, float]:
    """One flat dictionary of fractions, from a truth and the detections for each image.

    A figure that the truth leaves undefined, such as the AP of a class with no object, is absent.
    A `limit` of 0 follows the truth, as in `detection_limit`.
    """
    truths, detections = (
        [rows.take(rows.valid) for rows in images] for images in (truths, detections)
    )
    limit = limit or detection_limit(max(int((~truth.ignored()).sum()) for truth in truths))
    truths = list(map(_by_class, truths, detections))
    return {
        chosen.prefix + key: value
        for chosen in (protocol(name, voc_iou, limit) for name in protocols)
        for key, value in chosen.score(truths, detections, class_names).items()
    }
