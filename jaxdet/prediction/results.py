"""The files of results. Each takes the detections as they come, and keeps none in memory."""

import json
import shutil
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath
from typing import Any, Protocol

import numpy as np

from jaxdet.data.files import is_image
from jaxdet.data.writers import yolo
from jaxdet.data.writers.coco_results import result_rows
from jaxdet.inference import Model
from jaxdet.outputs import Output
from jaxdet.prediction import video
from jaxdet.prediction.inputs import Item
from jaxdet.prediction.names import Names
from jaxdet.runtime import scratch_file
from jaxdet.structs import Instances
from jaxdet.viz.drawing import draw, encode

RESULTS, COCO = "detections.json", "coco.json"
FORMATS = ("json", "coco", "yolo")


class Writer(Protocol):
    files: list[str]  # Those that it may write.

    def add(self, item: Item, found: Instances) -> None: ...

    def close(self) -> None: ...


class _Rows:
    """A JSON list, with a row on each line. It is written only if some image was read."""

    def __init__(self, name: str, model: Model, output: Output) -> None:
        self.files, self._model, self._output = [name], model, output
        self._lines, self._seen = scratch_file(self), 0

    def rows(self, item: Item, found: Instances, masks: list | None) -> Iterable[dict[str, Any]]:
        for i, label in enumerate(found.labels):
            yield {
                "file": item.name,
                **_frame(item),
                "class": self._model.class_names[label],
                "score": round(found.scores[i].item(), 4),
                "box": found.boxes[i].astype(float).round(2).tolist(),
                **({"mask": masks[i]} if masks else {}),
            }

    def add(self, item: Item, found: Instances) -> None:
        self._seen += 1
        masks = None if found.masks is None else self._model.rles(found, item.size)
        for row in self.rows(item, found, masks):
            opening = b",\n  " if self._lines.tell() else b"  "
            self._lines.write(opening + json.dumps(row).encode())

    def close(self) -> None:
        if self._seen:
            self._lines.seek(0)
            with self._output.claim(self.files[0]).open("wb") as file:
                file.write(b"[\n")
                shutil.copyfileobj(self._lines, file)
                file.write(b"\n]\n")


def _frame(item: Item) -> dict[str, int]:
    return {} if item.frame is None else {"frame": item.frame}


class _Coco(_Rows):
    """An image's id is the number that it is named by, if all are. Else ids count from 1."""

    def __init__(self, model: Model, inputs: Collection[str], output: Output) -> None:
        super().__init__(COCO, model, output)
        stems = {name: PurePosixPath(name).stem for name in inputs}
        ids = {
            name: int(stem) for name, stem in stems.items() if is_image(name) and stem.isdecimal()
        }
        self._ids = ids if len({*ids.values()}) == len(inputs) else {}
        self._categories = [*zip(model.class_ids, model.class_names, strict=True)]

    def rows(self, item: Item, found: Instances, masks: list | None) -> Iterable[dict[str, Any]]:
        image = self._ids.get(item.name, self._seen), item.name
        return (row | _frame(item) for row in result_rows(image, found, self._categories, masks))


class _Yolo:
    """`labels/STEM.txt`, as training reads it: without scores. A video has a folder of frames."""

    def __init__(self, model: Model, inputs: Collection[str], names: Names, output: Output) -> None:
        self._class_names, self._output = model.class_names, output
        self.files, self._places, self._seen = [names.new("labels/classes", ".txt")], {}, False
        for name in inputs:
            stem, suffix = f"labels/{name.rpartition('.')[0]}", ".txt" if is_image(name) else ""
            is_free = names.is_free(stem + suffix)
            self._places[name] = names.new(stem if is_free else f"labels/{name}", suffix)
        self.files += [place for name, place in self._places.items() if is_image(name)]

    def add(self, item: Item, found: Instances) -> None:
        name, self._seen = self._places[item.name], True
        if item.frame is not None:
            name = f"{name}/{item.frame:06}.txt"
            self._output.check([name], [])
        corners = found.boxes.astype(float) / np.tile(item.size[::-1], 2)
        self._output.write(
            name, yolo.label_text(found.labels, corners, digits=6).encode(), editable=True
        )

    def close(self) -> None:
        if self._seen:
            text = "".join(f"{name}\n" for name in self._class_names)
            self._output.write(self.files[0], text.encode(), editable=True)


class _Drawn:
    """A copy of each image and video, with the detections on it."""

    def __init__(self, model: Model, inputs: Collection[str], names: Names, output: Output) -> None:
        self._class_names, self._output = model.class_names, output
        self._places = {name: video.copy_name(name, names) for name in inputs}
        self.files, self._recorder = [*self._places.values()], video.Recorder(output)

    def add(self, item: Item, found: Instances) -> None:
        picture, name = draw(item.pixels, found, self._class_names), self._places[item.name]
        if item.frame is None:
            self._output.write(name, encode(picture, PurePosixPath(name).suffix))
        else:
            self._recorder.add(name, picture, item.rate)

    def close(self) -> None:
        self._recorder.close()


def writers(
    formats: Collection[str], drawn: bool, model: Model, inputs: Collection[str], output: Output
) -> list[Writer]:
    """`detections.json` is always written."""
    names = Names(inputs if drawn else ())  # A drawn copy has the first claim to its own name.
    chosen: list[Writer] = [_Rows(RESULTS, model, output)]
    if drawn:
        chosen.append(_Drawn(model, inputs, names, output))
    if "coco" in formats:
        chosen.append(_Coco(model, inputs, output))
    if "yolo" in formats:
        chosen.append(_Yolo(model, inputs, names, output))
    return chosen
