"""The result files of Darknet's `detector valid`: Pascal VOC's, one for each class, and COCO's."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from jaxdet.conventions import COCO_IDS
from jaxdet.data.dataset import Dataset, Id
from jaxdet.data.writers.coco_results import category_ids
from jaxdet.data.writers.exported import safe
from jaxdet.structs import Instances

log = logging.getLogger(__name__)

COCO_FILE = "coco_results.json"


def file_names(class_names: Sequence[str]) -> list[str]:
    """Those of the classes, and then COCO's."""
    names = list(map(safe, class_names))
    if len({name.casefold() for name in names}) < len(names):
        names = [f"{name}_{label}" for label, name in enumerate(names)]
    return [*(f"comp4_det_test_{name}.txt" for name in names), COCO_FILE]


def _image_ids(dataset: Dataset, stems: Sequence[str]) -> Sequence[Id]:
    """The dataset's own; else the number that each name ends in, as COCO's names do."""
    endings = [int(found[0]) if (found := re.search(r"\d+$", s)) else None for s in stems]
    for ids in [record.id for record in dataset.records], endings:
        if len(known := [id for id in ids if id is not None]) == len(dataset) == len(set(known)):
            return known
    log.warning("The images have no numbers of their own, so %s counts them from 1.", COCO_FILE)
    return range(1, 1 + len(dataset))


def result_files(dataset: Dataset, detections: Sequence[Instances]) -> dict[str, bytes]:
    """By name. VOC's corners count from 1."""
    names, stems = dataset.class_names, [PurePosixPath(r.name).stem for r in dataset.records]
    if len(set(stems)) < len(stems):
        stems = [str(PurePosixPath(record.name).with_suffix("")) for record in dataset.records]
    is_coco = len(names) == 80 and not dataset.class_ids
    categories = COCO_IDS if is_coco else category_ids(dataset)
    lines, rows = [list[str]() for _ in names], []
    for record, stem, id, found in zip(
        dataset.records, stems, _image_ids(dataset, stems), detections, strict=True
    ):
        height, width = record.size
        for (x1, y1, x2, y2), label, score in zip(
            found.boxes.tolist(), found.labels.tolist(), found.scores.tolist(), strict=True
        ):
            values = score, x1 + 1, y1 + 1, min(x2 + 1, width), min(y2 + 1, height)
            lines[label].append(" ".join([stem, *(f"{value:f}" for value in values)]) + "\n")
            if categories[label] is not None:
                box = [round(value, 6) for value in (x1, y1, x2 - x1, y2 - y1)]
                row = dict(image_id=id, category_id=categories[label], bbox=box)
                rows.append(json.dumps(row | dict(score=round(score, 6))))
    texts = [*map("".join, lines), "[\n" + ",\n".join(rows) + "\n]\n"]
    contents = (text.encode(errors="surrogateescape") for text in texts)
    return dict(zip(file_names(names), contents, strict=True))
