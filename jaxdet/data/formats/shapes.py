"""The built-in generated set: a TFDS dataset, prepared once into the cache."""

import contextlib
import functools
import io
import logging
from collections.abc import Iterator
from typing import Any, ClassVar

import cv2
import filelock
import numpy as np
import tensorflow_datasets.public_api as tfds
from PIL import Image

from jaxdet.data.dataset import Record, Source
from jaxdet.data.images import decode_image
from jaxdet.data.scenes import CLASS_NAMES, draw_scene
from jaxdet.runtime import cache_dir
from jaxdet.structs import Instances

log = logging.getLogger(__name__)

_SPLITS = {"train": 480, "val": 100, "test": 100}
_MASK_SIZE = 56


class JaxdetShapes(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")  # Raise it with any change to the scenes.
    RELEASE_NOTES: ClassVar = {"1.0.0": "Five classes of shape."}

    def _info(self) -> tfds.core.DatasetInfo:
        objects = {
            "bbox": tfds.features.BBoxFeature(),
            "label": tfds.features.ClassLabel(names=CLASS_NAMES),
            "mask": tfds.features.Tensor(
                shape=(_MASK_SIZE, _MASK_SIZE), dtype=np.uint8, encoding="zlib"
            ),
        }
        features = {
            "image": tfds.features.Image(encoding_format="png"),
            "image/filename": tfds.features.Text(),
            "objects": tfds.features.Sequence(objects),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description="Shapes of many sizes that hide one another, over clutter.",
            features=tfds.features.FeaturesDict(features),
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Iterator]:
        return {split: self._generate_examples(split) for split in _SPLITS}

    def _generate_examples(self, split: str) -> Iterator[tuple[int, dict[str, Any]]]:
        for index in range(_SPLITS[split]):
            scene = draw_scene(np.random.default_rng([list(_SPLITS).index(split), index]))
            (height, width, _), objects = scene.image.shape, []
            for label, mask in zip(scene.labels, scene.masks, strict=True):
                x, y, w, h = cv2.boundingRect(mask.view(np.uint8))
                crop = 255 * mask[y : y + h, x : x + w].astype(np.uint8)
                box = tfds.features.BBox(y / height, x / width, (y + h) / height, (x + w) / width)
                objects.append(
                    {"bbox": box, "label": label, "mask": cv2.resize(crop, (_MASK_SIZE,) * 2)}
                )
            # Given a file object, TFDS stores the image without TensorFlow.
            png = io.BytesIO(cv2.imencode(".png", scene.image[..., ::-1])[1].tobytes())
            yield (
                index,
                {"image": png, "image/filename": f"{split}_{index:04}.png", "objects": objects},
            )


def read() -> Source:
    folder = cache_dir() / "datasets"
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / "shapes.lock"):
        builder = JaxdetShapes(data_dir=folder, file_format="array_record")
        if not builder.is_prepared():
            log.info("Generating the built-in dataset, once, into %s", folder)
            # TFDS prints as it works, and standard output is for results.
            with (
                contextlib.redirect_stdout(io.StringIO()),
                contextlib.redirect_stderr(io.StringIO()),
            ):
                builder.download_and_prepare(
                    download_config=tfds.download.DownloadConfig(try_download_gcs=False)
                )

    def records(split: str) -> list[Record]:
        rows = builder.as_data_source(split, decoders={"image": tfds.decode.SkipDecoding()})
        return sorted((_record(row) for row in rows), key=lambda record: record.name)

    return Source(CLASS_NAMES, {split: functools.partial(records, split) for split in _SPLITS})


def _record(row: dict[str, Any]) -> Record:
    width, height = Image.open(io.BytesIO(row["image"])).size
    objects = row["objects"]
    boxes = np.round(np.array(objects["bbox"])[:, [1, 0, 3, 2]] * [width, height, width, height])
    truth = Instances.of(boxes, objects["label"], masks=np.array(objects["mask"]))
    read: Any = functools.partial(decode_image, row["image"])
    return Record(row["image/filename"].decode(), (height, width), truth, read)
