"""Detections on a dataset where `Model.evaluate` cannot serve: with no labels, or with no model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxdet import evaluation, hosts
from jaxdet.conventions import detection_limit
from jaxdet.data.dataset import Dataset
from jaxdet.data.results import read_results
from jaxdet.evaluation.masks import MaskScores
from jaxdet.inference import Model
from jaxdet.structs import Instances


def predict_dataset(
    model: Model, dataset: Dataset, each: Callable[[int, Instances], None]
) -> list[Instances]:
    """As in `Model.evaluate`, only `each` sees the masks, and processes share the images."""

    def own_share() -> list[dict[str, Any]]:
        own, size, kept = hosts.share(len(dataset)), model.config.eval.batch_size, []
        for start in range(0, len(own), size):
            chunk = own[start : start + size]
            images = (dataset.records[index].pixels() for index in chunk)
            for index, found in zip(chunk, model.predict(images), strict=True):
                each(index, found)
                kept.append(vars(found.replace(masks=None)))
        return kept

    return [Instances(**fields) for share in hosts.on_each(own_share) for fields in share]


def score_results(
    path: Path, dataset: Dataset, config: ConfigDict
) -> tuple[dict[str, float], list[Instances]]:
    """The scores of a COCO results file by a config's protocols, and its detections."""
    data, settings, names = config.data, config.eval, dataset.class_names
    found, masks = read_results(path, dataset, bool(data.classes or data.ignore_classes))
    truths = [dataset.truth(index) for index in range(len(dataset))]
    limit = settings.max_detections or detection_limit(dataset.most_objects())
    mask_scores = MaskScores(names, limit)
    if masks and dataset.has_masks:
        for index, rles in enumerate(masks):
            mask_scores.add(index, *dataset.outlined_truth(index), found[index], rles)
    scores = evaluation.score(truths, found, names, settings.protocols, settings.voc_iou, limit)
    return scores | mask_scores.scores(), found
