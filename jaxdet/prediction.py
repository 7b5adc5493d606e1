"""Prediction over image files: `detections.json`, and a drawn copy of each image."""

import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from jaxdet.data.images import SUFFIXES, UnreadableImageError, files_under, read_image
from jaxdet.errors import UserError, first_few
from jaxdet.inference import Model
from jaxdet.structs import Instances
from jaxdet.viz.drawing import draw

log = logging.getLogger(__name__)

RESULTS = "detections.json"


class _Output:
    """A folder in which only the files that were written here before may be replaced."""

    def __init__(self, folder: Path) -> None:
        if folder.exists() and not folder.is_dir():
            raise UserError(f"--output: {folder} is a file. Give a folder.")
        self._folder, self._ledger = folder, folder / ".written"
        names = self._ledger.read_bytes().split(b"\0")[:-1] if self._ledger.exists() else []
        self.written = {(folder / os.fsdecode(name)).resolve() for name in names}

    def check(self, names: list[str], inputs: list[Path]) -> None:
        replaceable = self.written - {path.resolve() for path in inputs}
        for path in (self._folder / name for name in names):
            if path.exists() and path.resolve() not in replaceable:
                raise UserError(f"--output: a result would replace {path}. Choose another folder.")

    def write(self, name: str, content: bytes) -> None:
        path = self._folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.resolve() not in self.written:
            with self._ledger.open("ab") as ledger:
                ledger.write(os.fsencode(name) + b"\0")
        path.write_bytes(content)


def _inputs(source: Path, drawn: set[Path]) -> dict[str, Path]:
    """The images to read, by the names that their results take."""
    if not source.exists():
        raise UserError(f"--input: {source} does not exist.")
    root, files = source.parent, [source]
    if source.is_dir():
        root, files = source, [path for path in files_under(source) if path.resolve() not in drawn]
    named = {path.relative_to(root).as_posix(): path for path in files}
    images = {name: path for name, path in named.items() if path.suffix.lower() in SUFFIXES}
    if not images:
        endings = ", ".join(sorted(SUFFIXES))
        raise UserError(f"--input: there is no image at {source}. Images end in {endings}.")
    if others := [name for name in named if name not in images]:
        log.warning("Files skipped for their type: %d (%s)", len(others), first_few(others, 3))
    return images


def _detect(
    model: Model, inputs: dict[str, Path], threshold: float
) -> Iterator[tuple[str, np.ndarray, Instances]]:
    names, size = list(inputs), model.config.eval.batch_size
    for start in range(0, len(names), size):
        images = {}
        for name in names[start : start + size]:
            try:
                images[name] = read_image(inputs[name])
            except UnreadableImageError as error:
                log.warning("%s", error)
        results = model.predict(images.values(), threshold)
        yield from zip(images, images.values(), results, strict=True)


def _encoded(image: np.ndarray, name: str) -> bytes:
    suffix = Path(name).suffix.lower().replace("jfif", "jpg")
    return cv2.imencode(suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].tobytes()


def predict_files(model: Model, source: Path, folder: Path, threshold: float) -> tuple[int, int]:
    """The numbers of images and of detections. An unreadable file is reported and skipped."""
    output = _Output(folder)
    inputs = _inputs(source, output.written)
    output.check([*inputs, RESULTS], [*inputs.values()])
    lines, count = [], 0
    try:
        for name, image, found in _detect(model, inputs, threshold):
            output.write(name, _encoded(draw(image, found, model.class_names), name))
            count += 1
            for i, label in enumerate(found.labels):
                score, box = round(found.scores[i].item(), 4), found.boxes[i].astype(float).round(2)
                row = {"file": name, "class": model.class_names[label], "score": score}
                lines.append("  " + json.dumps(row | {"box": box.tolist()}))
    finally:  # An interrupted run keeps what it found.
        if count:
            output.write(RESULTS, ("[\n" + ",\n".join(lines) + "\n]\n").encode())
    if not count:
        raise UserError(f"--input: no image at {source} could be read.")
    return count, len(lines)
