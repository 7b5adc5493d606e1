"""A TensorFlow Datasets set in ArrayRecord, with the features of its `voc` and `coco`."""

import contextlib
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets.public_api as tfds

from jaxdet.data.dataset import Dataset
from jaxdet.data.masks import as_png
from jaxdet.data.writers.exported import (
    Splits,
    class_names,
    image_ids,
    named_images,
    relative_boxes,
)

LOSES = ()

Row = dict[str, Any]


def row(name: str, id: int, image: bytes, objects: Iterable[Row]) -> Row:
    # Given a file object, TFDS stores an image without TensorFlow.
    return {
        "image": io.BytesIO(image),
        "image/filename": name,
        "image/id": id,
        "objects": list(objects),
    }


def object_row(
    box: Sequence[float],
    label: int,
    area: float,
    mask: bytes | None,
    crowd: bool = False,
    difficult: bool = False,
) -> Row:
    """`box` is corners as shares of the image's size, and `mask` a PNG."""
    bbox = tfds.features.BBox(ymin=box[1], xmin=box[0], ymax=box[3], xmax=box[2])
    fields = dict(bbox=bbox, label=label, area=area, is_crowd=crowd, is_difficult=difficult)
    return fields | ({} if mask is None else {"segmentation": io.BytesIO(mask)})


def prepare(
    data_dir: Path,
    title: str,
    version: str,
    names: Sequence[str],
    splits: Mapping[str, Iterable[Row]],
    masks: bool,
) -> None:
    """Run a TFDS builder over the rows, into `data_dir/title/version`."""
    objects = {
        "bbox": tfds.features.BBoxFeature(),
        "label": tfds.features.ClassLabel(names=names),
        "area": np.float32,
        "is_crowd": np.bool_,
        "is_difficult": np.bool_,
    } | ({"segmentation": tfds.features.Image(shape=(None, None, 1))} if masks else {})
    features = {
        "image": tfds.features.Image(),
        "image/filename": tfds.features.Text(),
        "image/id": np.int64,
        "objects": tfds.features.Sequence(objects),
    }

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
        name, VERSION = title, tfds.core.Version(version)

        def _info(self) -> tfds.core.DatasetInfo:
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, dl_manager: Any) -> dict[str, Iterator]:
            return {split: self._generate_examples(split) for split in splits}

        def _generate_examples(self, split: str) -> Iterator[tuple[int, Row]]:
            return enumerate(splits[split])

    # TFDS prints as it works, and standard output is for results.
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        builder = Builder(data_dir=data_dir, file_format="array_record")
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )


def write(splits: Splits, folder: Path) -> None:
    """The set takes the folder's name, and the folder can serve as a `TFDS_DATA_DIR`."""
    masks = any(dataset.has_masks for dataset in splits.values())
    title = re.sub(r"[^a-z0-9]+", "_", folder.name.lower()).strip("_")
    if not title[:1].isalpha():  # As TFDS requires of a name.
        title = f"data_{title}".strip("_")
    rows = {re.sub(r"\W", "_", split): _rows(dataset, masks) for split, dataset in splits.items()}
    prepare(folder, title, "1.0.0", class_names(splits), rows, masks)
    with contextlib.suppress(OSError):
        (folder / "downloads/extracted").rmdir()
        (folder / "downloads").rmdir()


def _rows(dataset: Dataset, masks: bool) -> Iterator[Row]:
    ids = image_ids(dataset)
    is_whole = all(isinstance(id, int) and abs(id) < 2**63 for id in ids)
    for index, name, data in named_images(dataset):
        size, boxes = dataset.records[index].size, relative_boxes(dataset, index).tolist()
        objects = (
            object_row(
                box,
                int(item["label"]),
                item["area"] or np.subtract(item["box"][2:], item["box"][:2]).prod(),
                as_png(mask, size) if masks else None,
                item["crowd"],
                item["difficult"],
            )
            for box, item, mask in zip(
                boxes, dataset.rows(index), dataset.masks(index), strict=True
            )
        )
        yield row(name, int(ids[index]) if is_whole else 1 + index, data, objects)
