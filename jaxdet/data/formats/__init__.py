"""Dataset formats, a module each.

A module has `find(folder)`, which lists the files that are in its format, and
`read(paths, folder, options)`, which gives a `Source` of splits as they are written. The checks
that all formats share come afterwards, in `soundness`.
"""

from types import ModuleType
from typing import NamedTuple

from jaxdet.data.formats import coco, csv_rows, tfds, tfrecord, voc, yolo


class Format(NamedTuple):
    title: str
    module: ModuleType
    suffixes: tuple[str, ...]  # Of a file that `data.path` may name.
    relative: bool  # Whether boxes are shares of their image's size.
    pixel_origin: bool  # Whether its corners may be pixel numbers, so `data.pixel_origin` applies.


# Where a folder holds several, the first is taken.
FORMATS = {
    "voc": Format("Pascal VOC", voc, (".xml",), relative=False, pixel_origin=True),
    "coco": Format("COCO JSON", coco, (".json",), relative=False, pixel_origin=False),
    "yolo": Format("YOLO text", yolo, yolo.SUFFIXES, relative=True, pixel_origin=False),
    "csv": Format("CSV", csv_rows, csv_rows.SUFFIXES, relative=False, pixel_origin=True),
    "tfds": Format("TensorFlow Datasets", tfds, (), relative=True, pixel_origin=True),
    "tfrecord": Format("TFRecord", tfrecord, (), relative=True, pixel_origin=True),
}
