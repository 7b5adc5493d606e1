"""The TF Object Detection API's input: `SPLIT.record` and `label_map.pbtxt`."""

import hashlib
from pathlib import Path
from typing import Any

from google.protobuf import text_encoding

from jaxdet.data.dataset import Dataset
from jaxdet.data.formats.features import example_class
from jaxdet.data.formats.record_files import framed
from jaxdet.data.masks import as_png
from jaxdet.data.writers.exported import (
    Splits,
    class_ids,
    class_names,
    image_ids,
    named_images,
    put,
    relative_boxes,
)

LOSES = ()


def write(splits: Splits, folder: Path) -> None:
    ids, names = class_ids(splits, least=1), class_names(splits)
    items = (
        f'item {{\n  id: {id}\n  name: "{text_encoding.CEscape(name, as_utf8=True)}"\n}}\n'
        for id, name in zip(ids, names, strict=True)
    )
    put(folder / "label_map.pbtxt", "".join(items))
    for split, dataset in splits.items():
        source_ids = image_ids(dataset)
        with (folder / f"{split}.record").open("wb") as file:
            for index, name, data in named_images(dataset):
                texts = {
                    "encoded": [data],
                    "format": [b"png" if name.endswith(".png") else b"jpeg"],
                    "filename": [name.encode()],
                    "source_id": [str(source_ids[index]).encode()],
                    "key/sha256": [hashlib.sha256(data).hexdigest().encode()],
                }
                file.write(framed(_example(dataset, index, texts, ids)))


def _example(dataset: Dataset, index: int, texts: dict[str, list[bytes]], ids: list[int]) -> bytes:
    rows, size = dataset.rows(index), dataset.records[index].size
    texts["object/class/text"] = [dataset.class_names[label].encode() for label in rows["label"]]
    if dataset.has_masks:
        texts["object/mask"] = [as_png(mask, size) for mask in dataset.masks(index)]
    corners = zip(("xmin", "ymin", "xmax", "ymax"), relative_boxes(dataset, index).T, strict=True)
    floats = {f"object/bbox/{key}": values.tolist() for key, values in corners}
    if rows["area"].any():
        floats["object/area"] = dataset.truth(index).areas.tolist()
    integers = {
        "height": [size[0]],
        "width": [size[1]],
        "object/class/label": [ids[label] for label in rows["label"]],
        "object/is_crowd": rows["crowd"].astype(int).tolist(),
        "object/difficult": rows["difficult"].astype(int).tolist(),
    }
    kinds: dict[str, dict[str, Any]] = dict(
        bytes_list=texts, float_list=floats, int64_list=integers
    )
    features = {
        f"image/{key}": {kind: {"value": values}}
        for kind, lists in kinds.items()
        for key, values in lists.items()
    }
    return example_class()(features={"feature": features}).SerializeToString(deterministic=True)
