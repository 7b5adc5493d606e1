"""YOLO text: `images/SPLIT/` and `labels/SPLIT/`, with a `data.yaml` and Darknet's own files."""

from pathlib import Path

import numpy as np
import yaml

from jaxdet.data.layout import usual_name
from jaxdet.data.writers.exported import Splits, class_names, named_images, put, relative_boxes

LOSES = ("masks", "ignore regions")


def label_text(labels: np.ndarray, corners: np.ndarray, digits: int) -> str:
    """From corners that are shares of the image's size."""
    boxes = np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])
    return "".join(
        f"{label} {' '.join(f'{value:.{digits}g}' for value in box)}\n"
        for label, box in zip(labels, boxes, strict=True)
    )


def write(splits: Splits, folder: Path) -> None:
    for split, dataset in splits.items():
        listed = []
        for index, name, data in named_images(dataset):
            put(folder / "images" / split / name, data)
            listed.append(f"images/{split}/{name}\n")
            rows, corners = dataset.rows(index), relative_boxes(dataset, index)
            real = ~(rows["crowd"] | rows["difficult"])
            text = label_text(rows["label"][real], corners[real], digits=10)
            put(folder / "labels" / split / f"{Path(name).stem}.txt", text)
        put(folder / f"{split}.txt", "".join(listed))

    names = class_names(splits)
    # Ultralytics knows only `val`, and Darknet only `valid`.
    keys = {split: split if usual_name(split) in splits else usual_name(split) for split in splits}
    project = {key: f"images/{split}" for split, key in keys.items()}
    content = project | {"names": dict(enumerate(names))}
    put(folder / "data.yaml", yaml.safe_dump(content, allow_unicode=True, sort_keys=False))
    put(folder / "obj.names", "".join(f"{name}\n" for name in names))
    lists = [f"{'valid' if key == 'val' else key} = {split}.txt\n" for split, key in keys.items()]
    put(folder / "obj.data", f"classes = {len(names)}\n{''.join(lists)}names = obj.names\n")
