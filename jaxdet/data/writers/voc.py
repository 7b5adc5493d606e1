"""Pascal VOC: `Annotations/`, `JPEGImages/` and `ImageSets/Main/SPLIT.txt`."""

from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from jaxdet.data.dataset import Dataset
from jaxdet.data.writers.exported import Splits, Stems, encoded, put
from jaxdet.errors import UserError

LOSES = ("masks", "unused classes")


def write(splits: Splits, folder: Path) -> None:
    stems, written = Stems(), dict[tuple, str]()
    for split, dataset in splits.items():
        if unfit := [name for name in dataset.class_names if min(name) < " "]:
            raise UserError(
                f"XML cannot hold the class {unfit[0]!r}. Give it another in data.rename."
            )
        listed = []
        for index, record in enumerate(dataset.records):
            rows = dataset.rows(index)
            same = str(record.file), rows["box"].tobytes(), rows["label"].tobytes()
            if same not in written:  # `trainval` lists the files of `train` again.
                stem, (suffix, data) = stems.new(record), encoded(record)
                put(folder / "JPEGImages" / (stem + suffix), data)
                put(folder / "Annotations" / f"{stem}.xml", _xml(dataset, index, stem + suffix))
                written[same] = stem
            listed.append(written[same] + "\n")
        put(folder / "ImageSets/Main" / f"{split}.txt", "".join(listed))


def _add(parent: ElementTree.Element, tag: str, value: Any) -> None:
    element = ElementTree.SubElement(parent, tag)
    if isinstance(value, dict):
        for pair in value.items():
            _add(element, *pair)
    else:
        element.text = str(value)


def _xml(dataset: Dataset, index: int, name: str) -> bytes:
    root, (height, width) = ElementTree.Element("annotation"), dataset.records[index].size
    _add(root, "filename", name)
    _add(root, "size", dict(width=width, height=height, depth=3))
    for row in dataset.rows(index):
        # Whole numbers go without a point, as many tools need.
        corners = [f"{value:.4f}".rstrip("0").rstrip(".") for value in row["box"]]
        fields = dict(
            name=dataset.class_names[row["label"]],
            pose="Unspecified",
            truncated=0,
            difficult=int(row["difficult"] or row["crowd"]),
            bndbox=dict(zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)),
        )
        _add(root, "object", fields)
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8") + b"\n"
