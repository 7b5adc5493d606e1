"""Prediction over images and videos: results in several formats, and a drawn copy of each file."""

import contextlib
import itertools
import logging
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from jaxdet.data import canvases, tiles
from jaxdet.errors import UserError
from jaxdet.inference import Model
from jaxdet.outputs import Output
from jaxdet.prediction import inputs, results
from jaxdet.progress import Progress

log = logging.getLogger(__name__)

_LINE_EVERY = 5.0  # Seconds, in a pipe.
_SHRUNK = 16  # An image that is shrunk more than so many times has lost its small objects.


class Totals(NamedTuple):
    images: int
    frames: int
    detections: int
    unreadable: int


def predict_files(
    model: Model,
    source: Path,
    folder: Path,
    threshold: float,
    formats: Collection[str] = (),
    drawn: bool = True,
) -> Totals:
    """One batch is in memory at a time. An unreadable file is reported, and the rest go on."""
    output, config = Output(folder), model.config
    files = inputs.find(source, output.written)
    writers = results.writers(formats, drawn, model, files, output)
    output.check([name for writer in writers for name in writer.files], [*files.values()])

    is_tiled, reader = bool(tiles.Tiling.of(config).size), inputs.Reader(files, config)
    batch_size = 1 if is_tiled else config.eval.batch_size  # Tiles fill batches of their own.
    images = frames = detections = largest = 0
    with contextlib.ExitStack() as stack:
        for writer in writers:  # An interrupted run keeps what it found.
            stack.callback(writer.close)
        progress = stack.enter_context(Progress(0, reader.expected, unit="image"))
        stream = stack.enter_context(contextlib.closing(iter(reader)))
        next_line = time.monotonic() + _LINE_EVERY
        while batch := [*itertools.islice(stream, batch_size)]:
            each = model.predict([item.pixels for item in batch], threshold)
            for item, found in zip(batch, each, strict=True):
                for writer in writers:
                    writer.add(item, found)
                images += item.frame is None
                frames += item.frame is not None
                detections += len(found.labels)
                largest = max(largest, *item.size)
            if is_due := time.monotonic() > next_line:
                next_line = time.monotonic() + _LINE_EVERY
            progress.update(images + frames + reader.unreadable, line=is_due)
    if not images + frames:
        raise UserError(f"--input: no image or video at {source} could be read.")
    if "coco" not in formats and (stale := folder / results.COCO).exists():
        log.warning("%s is from an earlier prediction.", stale)
    if not is_tiled and largest > _SHRUNK * (side := max(canvases.extent(config.data))):
        log.warning(
            "An image of %d pixels was shrunk to %d. For small objects, try --tile.", largest, side
        )
    return Totals(images, frames, detections, reader.unreadable)
