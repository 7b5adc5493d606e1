"""The command `predict`."""

import json
import logging
import os
import signal
from argparse import Namespace
from pathlib import Path

import cv2

from jaxdet.cli.inputs import load_model
from jaxdet.detectors.yolo import is_classifier
from jaxdet.errors import UserError, suggest
from jaxdet.prediction import predict_files
from jaxdet.prediction.results import FORMATS, RESULTS

log = logging.getLogger(__name__)


def run(flags: Namespace) -> None:
    formats = {name.strip() for given in flags.format or () for name in given.split(",")}
    if unknown := sorted(formats.difference(FORMATS)):
        raise UserError(f"--format: there is no '{unknown[0]}'. {suggest(unknown[0], FORMATS)}")
    model = load_model(flags)
    source, output = Path(flags.input).expanduser(), Path(flags.output).expanduser()
    threshold = model.config.eval.threshold if flags.threshold is None else flags.threshold
    least = model.config.model.get("nms", {}).get("score_threshold", 0)
    if 0 < threshold < least:
        log.warning("NMS drops scores up to %g. Lower model.nms.score_threshold too.", least)

    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # Quiet: a fault gets our own message.
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # Keep what has been found.
    try:
        totals = predict_files(model, source, output, threshold, formats, drawn=not flags.no_draw)
    finally:
        signal.signal(signal.SIGTERM, before)

    listing = output / RESULTS
    if is_classifier(model.config.model):
        for row in json.loads(listing.read_bytes()):
            print(f"{row['file']}  {row['score']:7.2%}  {row['class']}")
    seen = {"image(s)": totals.images, "frame(s) of video": totals.frames}
    where = " and ".join(f"{count} {what}" for what, count in seen.items() if count)
    print(f"{totals.detections} detections in {where}, at threshold {threshold:g}: {listing}")
    if totals.unreadable:
        log.warning("Files that could not be read: %d", totals.unreadable)
