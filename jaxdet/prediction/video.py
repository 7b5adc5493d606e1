"""Reading and writing video, by the FFmpeg in OpenCV."""

import contextlib
import itertools
import logging
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from jaxdet.data.files import ImageFile
from jaxdet.data.images import UnreadableImageError
from jaxdet.errors import UserError
from jaxdet.outputs import Output
from jaxdet.prediction.names import Names

log = logging.getLogger(__name__)

_WRITTEN = (".mp4", ".mov", ".mkv", ".avi")  # These hold MPEG-4, which every OpenCV can encode.
SUFFIXES = (*_WRITTEN, ".m4v", ".webm", ".mpg", ".mpeg", ".wmv", ".mts", ".ts", ".flv")
_GAP = 250  # Frames.


def is_video(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def copy_name(name: str, names: Names) -> str:
    """That of a file's drawn copy: its own, unless that kind of video cannot be written."""
    if is_video(name) and not name.lower().endswith(_WRITTEN):
        return names.new(name, ".mp4")
    return name


def _for_ffmpeg(path: Path) -> Any:
    """Absolute, lest `http:a.mp4` be an address; bytes, as a `str` that is not UTF-8 crashes it."""
    return os.fsencode(path.absolute())


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[cv2.VideoCapture]:
    capture = cv2.VideoCapture(_for_ffmpeg(path), cv2.CAP_FFMPEG)
    try:
        yield capture
    finally:
        capture.release()


def length(path: Path) -> int:
    """The frames that its header states."""
    with _opened(path) as capture:
        return max(1, int(capture.get(cv2.CAP_PROP_FRAME_COUNT)))


def frames(path: Path) -> Iterator[tuple[np.ndarray, int, float]]:
    """Each as it is displayed, in RGB, with its number and the frame rate."""
    with _opened(path) as capture:
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        rate, stated = capture.get(cv2.CAP_PROP_FPS), capture.get(cv2.CAP_PROP_FRAME_COUNT)
        rate = rate if 0 < rate < math.inf else 25
        count = end = 0  # The frames that were read, and the number after the last of them.
        # A damaged frame reads as the end does, so only many in a row are taken for that.
        for number in itertools.count():
            if (frame := capture.read()[1]) is not None:
                yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB), number, rate
                count, end = count + 1, number + 1
            elif number > end + _GAP:
                break
    if not count:
        raise UnreadableImageError(ImageFile(path), "it is damaged, or is not a video")
    if count < end:
        log.warning("%s: damaged frames, left out: %d", path, end - count)
    if end < 0.95 * stated - 1:  # Some containers only estimate it.
        log.warning("%s ends after %d of its %d frames. Is it cut short?", path, end, stated)


class Recorder:
    """Writes one video after another."""

    def __init__(self, output: Output) -> None:
        self._output, self._name, self._writer = output, "", cv2.VideoWriter()

    def add(self, name: str, frame: np.ndarray, rate: float) -> None:
        # MPEG-4 takes even sides.
        frame = cv2.copyMakeBorder(
            frame, 0, len(frame) % 2, 0, frame.shape[1] % 2, cv2.BORDER_REPLICATE
        )
        if name != self._name:
            self._name, path = name, self._output.claim(name)
            codec, size = cv2.VideoWriter.fourcc(*"mp4v"), frame.shape[1::-1]
            # Its clock counts to 65,535, and so fits any rate only to two places.
            if not self._writer.open(
                _for_ffmpeg(path), cv2.CAP_FFMPEG, codec, round(rate, 2), size
            ):
                raise UserError(f"Cannot write the video {path}. --no_draw goes without.")
        self._writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))

    def close(self) -> None:
        self._writer.release()
