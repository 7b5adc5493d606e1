"""Prediction over image files: `detections.json`, and a drawn copy of each image."""

import json
import logging
from pathlib import Path

import cv2
import numpy as np

from jaxdet.data.images import SUFFIXES, UnreadableImageError, files_under, read_image
from jaxdet.errors import UserError
from jaxdet.inference import Model
from jaxdet.viz.drawing import draw

log = logging.getLogger(__name__)


def _inputs(source: Path, output: Path) -> dict[str, Path]:
    """The images to read, by the names that their results take."""
    if not source.exists():
        raise UserError(f"--input: {source} does not exist.")
    if output.exists() and not output.is_dir():
        raise UserError(f"--output: {output} is a file. Give a folder.")
    root = source if source.is_dir() else source.parent
    paths = [
        path
        for path in (files_under(source) if source.is_dir() else [source])
        if path.suffix.lower() in SUFFIXES
    ]
    if root.resolve() in output.resolve().parents and (output / "detections.json").exists():
        paths = [
            path for path in paths if output.resolve() not in path.resolve().parents
        ]  # Drawn earlier.
    if not paths:
        raise UserError(
            f"--input: there is no image at {source}. Images end in {', '.join(sorted(SUFFIXES))}."
        )
    named = {path.relative_to(root).as_posix(): path for path in paths}
    # Of the files that a drawn copy would replace, only earlier drawn copies may go.
    originals, earlier = {path.resolve() for path in paths}, (output / "detections.json").exists()
    for name in named:
        if (output / name).resolve() in originals or ((output / name).exists() and not earlier):
            raise UserError(
                f"--output: a drawn copy would replace {output / name}. Choose another folder."
            )
    return named


def predict_files(model: Model, source: Path, output: Path, threshold: float) -> tuple[int, int]:
    """The numbers of images and of detections. An unreadable file is reported and skipped."""
    inputs, size = list(_inputs(source, output).items()), model.config.eval.batch_size
    rows, count = [], 0
    try:
        for start in range(0, len(inputs), size):
            images = {}
            for name, path in inputs[start : start + size]:
                try:
                    images[name] = read_image(path)
                except UnreadableImageError as error:
                    log.warning("%s", error)
            for (name, image), found in zip(
                images.items(), model.predict(list(images.values()), threshold), strict=True
            ):
                _write_image(output / name, draw(image, found, model.class_names))
                rows += [
                    {
                        "file": name,
                        "class": model.class_names[label],
                        "score": round(score, 4),
                        "box": [round(x, 2) for x in box],
                    }
                    for label, score, box in zip(
                        found.labels.tolist(),
                        found.scores.tolist(),
                        found.boxes.tolist(),
                        strict=True,
                    )
                ]
                count += 1
    finally:  # An interrupted run keeps what it found.
        if count:
            text = "[\n" + ",\n".join(f"  {json.dumps(row)}" for row in rows) + "\n]\n"
            (output / "detections.json").write_text(text, encoding="utf-8")
    if not count:
        raise UserError(f"--input: no image at {source} could be read.")
    return count, len(rows)


def _write_image(path: Path, image: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].tobytes())
