"""YOLO text: `images/SPLIT/` and `labels/SPLIT/`, with a `data.yaml` and Darknet's own files."""

from pathlib import Path

import numpy as np
import yaml

from jaxdet.data.layout import usual_name
from jaxdet.data.writers.exported import Splits, named_images, put, relative_boxes

LOSES = ("masks", "ignore regions")


def write(splits: Splits, folder: Path) -> None:
    for split, dataset in splits.items():
        listed = []
        for index, name, data in named_images(dataset):
            put(folder / "images" / split / name, data)
            listed.append(f"images/{split}/{name}\n")
            rows, corners = dataset.rows(index), relative_boxes(dataset, index)
            boxes = np.hstack(
                [(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]]
            )
            lines = [
                f"{row['label']} {' '.join(f'{value:.10g}' for value in box)}\n"
                for row, box in zip(rows, boxes, strict=True)
                if not row["crowd"] and not row["difficult"]
            ]
            put(folder / "labels" / split / f"{Path(name).stem}.txt", "".join(lines))
        put(folder / f"{split}.txt", "".join(listed))

    names = next(iter(splits.values())).class_names
    # Ultralytics knows only `val`, and Darknet only `valid`.
    keys = {split: split if usual_name(split) in splits else usual_name(split) for split in splits}
    project = {key: f"images/{split}" for split, key in keys.items()}
    content = project | {"names": dict(enumerate(names))}
    put(folder / "data.yaml", yaml.safe_dump(content, allow_unicode=True, sort_keys=False))
    put(folder / "obj.names", "".join(f"{name}\n" for name in names))
    lists = [f"{'valid' if key == 'val' else key} = {split}.txt\n" for split, key in keys.items()]
    put(folder / "obj.data", f"classes = {len(names)}\n{''.join(lists)}names = obj.names\n")
