"""Prediction over image files: `detections.json`, and a drawn copy of each image."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxdet.data.files import IMAGE_SUFFIXES, ImageFile, files_under, is_image
from jaxdet.data.images import UnreadableImageError, read_image
from jaxdet.data.tiles import tile_size
from jaxdet.errors import UserError, first_few
from jaxdet.inference import Model
from jaxdet.outputs import Output
from jaxdet.structs import Instances
from jaxdet.viz.drawing import draw, encode

log = logging.getLogger(__name__)

RESULTS = "detections.json"


def _inputs(source: Path, drawn: set[Path]) -> dict[str, Path]:
    """The images to read, by the names that their results take."""
    if not source.exists():
        raise UserError(f"--input: {source} does not exist.")
    root, files = source.parent, [source]
    if source.is_dir():
        root, files = source, [path for path in files_under(source) if path.resolve() not in drawn]
    named = {path.relative_to(root).as_posix(): path for path in files}
    images = {name: path for name, path in named.items() if is_image(name)}
    if not images:
        endings = ", ".join(sorted(IMAGE_SUFFIXES))
        raise UserError(f"--input: there is no image at {source}. Images end in {endings}.")
    if others := [name for name in named if name not in images]:
        log.warning("Files skipped for their type: %d (%s)", len(others), first_few(others, 3))
    return images


def _detect(
    model: Model, inputs: dict[str, Path], threshold: float
) -> Iterator[tuple[str, np.ndarray, Instances]]:
    # A large image fills batches with its own tiles.
    names, size = list(inputs), 1 if tile_size(model.config.data) else model.config.eval.batch_size
    for start in range(0, len(names), size):
        images = {}
        for name in names[start : start + size]:
            try:
                images[name] = read_image(ImageFile(inputs[name]), model.config.data.max_megapixels)
            except UnreadableImageError as error:
                log.warning("%s", error)
        results = model.predict(images.values(), threshold)
        yield from zip(images, images.values(), results, strict=True)


def predict_files(model: Model, source: Path, folder: Path, threshold: float) -> tuple[int, int]:
    """The numbers of images and of detections. An unreadable file is reported and skipped."""
    output = Output(folder)
    inputs = _inputs(source, output.written)
    output.check([*inputs, RESULTS], [*inputs.values()])
    lines, count = [], 0
    try:
        for name, image, found in _detect(model, inputs, threshold):
            output.write(name, encode(draw(image, found, model.class_names), Path(name).suffix))
            count += 1
            masks = [] if found.masks is None else model.rles(found, image.shape)
            for i, label in enumerate(found.labels):
                score, box = round(found.scores[i].item(), 4), found.boxes[i].astype(float).round(2)
                row = {"file": name, "class": model.class_names[label], "score": score}
                row |= {"box": box.tolist()} | ({"mask": masks[i]} if masks else {})
                lines.append("  " + json.dumps(row))
    finally:  # An interrupted run keeps what it found.
        if count:
            output.write(RESULTS, ("[\n" + ",\n".join(lines) + "\n]\n").encode())
    if not count:
        raise UserError(f"--input: no image at {source} could be read.")
    return count, len(lines)
