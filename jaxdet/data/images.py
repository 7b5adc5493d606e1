"""Reading images as uint8 RGB, and proving that they can be read."""

import contextlib
import hashlib
import io
import logging
import os
import struct
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image

from jaxdet.data import cache
from jaxdet.data.files import Blob
from jaxdet.errors import UserError

log = logging.getLogger(__name__)

Size = tuple[int, int]  # Height and width.

_UNDECODABLE = "it is cut short, damaged, or not of 8 or 16 bits"
_REDUCED = {
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
}
_one_giant = threading.Lock()


class UnreadableImageError(UserError):
    def __init__(self, file: Blob, cause: str = "it is damaged, or is not an image") -> None:
        super().__init__(f"Cannot read {file}: {cause}.")


class Header(NamedTuple):
    kind: str  # Pillow's name for its format.
    stored: Size
    displayed: Size  # After EXIF rotation.
    rotated: bool


class Inspection(NamedTuple):
    header: Header
    deep: bool  # Whether it has 16 bits.
    digest: bytes  # Of the whole file.
    look: bytes  # 256 bits, few of which change when it is resized or saved again.


def _bytes(file: Blob) -> bytes:
    try:
        return file.read()
    except OSError as error:
        raise UnreadableImageError(file, error.strerror or str(error)) from error


def _opened(data: bytes) -> Image.Image:
    """`Image.open` without its limit on pixels, which can be lifted only for the whole process."""
    Image.init()
    for kind in ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "AVIF", "JPEG2000", "PPM"):
        factory, accepts = Image.OPEN[kind]
        if accepts and accepts(data[:16]) is True:
            return factory(io.BytesIO(data), "")
    raise ValueError("not an image")


def _header(file: Blob, data: bytes, max_megapixels: int) -> Header:
    try:
        with _opened(data) as image:
            # The base method reads only the header; PNG's own would decode the pixels first.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
            kind, stored = str(image.format).replace("MPO", "JPEG"), (image.height, image.width)
    except (OSError, ValueError, SyntaxError, struct.error, Image.DecompressionBombError) as error:
        raise UnreadableImageError(file) from error
    if stored[0] * stored[1] > max_megapixels * 10**6:
        cause = f"at {stored[1]}x{stored[0]} it has over {max_megapixels} megapixels"
        raise UnreadableImageError(file, f"{cause} (data.max_megapixels)")
    if kind == "TIFF":  # Pillow and OpenCV both apply a TIFF's orientation, always.
        orientation = 1
    displayed = stored[::-1] if orientation in (5, 6, 7, 8) else stored
    return Header(kind, stored, displayed, orientation in range(2, 9))


def _decode(file: Blob, data: bytes, flags: int, size: Size) -> np.ndarray:
    # Many threads that each decoded a gigabyte at once would exhaust the memory.
    with _one_giant if size[0] * size[1] > 10**8 else contextlib.nullcontext():
        try:
            image = cv2.imdecode(np.frombuffer(data, np.uint8), flags | cv2.IMREAD_ANYDEPTH)
        except cv2.error as error:
            raise UnreadableImageError(file) from error
    if image is None or image.dtype not in (np.uint8, np.uint16):
        raise UnreadableImageError(file, _UNDECODABLE)
    return image


def _rgb(file: Blob, data: bytes, rotate: bool, size: Size, reduction: int = 1) -> np.ndarray:
    """Grey is repeated and alpha is dropped.

    A 16-bit image is scaled from the fewest of 8, 10, 12, 14 or 16 bits that hold its largest
    value, since cameras seldom fill the range.
    """
    flags = (
        cv2.IMREAD_COLOR
        | _REDUCED.get(reduction, 0)
        | (0 if rotate else cv2.IMREAD_IGNORE_ORIENTATION)
    )
    image = _decode(file, data, flags, size)
    if image.dtype == np.uint16:
        excess = max(0, int(image.max()).bit_length() - 8)
        image = np.right_shift(image, excess + excess % 2, out=image).astype(np.uint8)
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB, dst=image)


def read_image(file: Blob, max_megapixels: int) -> np.ndarray:
    """As it is displayed."""
    data = _bytes(file)
    return _rgb(file, data, True, _header(file, data, max_megapixels).stored)


def read_annotated(file: Blob, size: Size, rotate: bool, reduction: int = 1) -> np.ndarray:
    """In the frame that has the annotated size; `rotate` decides where both have.

    A JPEG can be decoded at a `reduction` of 2, 4 or 8. Its sides are then rounded up.
    """
    data, wanted = _bytes(file), tuple(-(-side // reduction) for side in size)
    for choice in (rotate, not rotate):
        if (image := _rgb(file, data, choice, size, reduction)).shape[:2] == wanted:
            return image
    height, width = (reduction * side for side in image.shape[:2])
    raise UnreadableImageError(
        file, f"it is {width}x{height}, but is annotated as {size[1]}x{size[0]}"
    )


def _inspect(file: Blob, max_megapixels: int) -> Inspection:
    data = _bytes(file)
    header = _header(file, data, max_megapixels)
    # A JPEG at a fraction of its size is quicker to decode, and all its data is still read.
    fitting = (flag for by, flag in _REDUCED.items() if min(header.stored) >= 48 * by)
    flags = next(fitting, cv2.IMREAD_GRAYSCALE) if header.kind == "JPEG" else cv2.IMREAD_GRAYSCALE
    grey = _decode(file, data, flags, header.stored)
    small = cv2.resize(grey, (32, 32), interpolation=cv2.INTER_AREA).astype(np.float32)
    waves = cv2.dct(small)[:16, :16]
    look = np.packbits(waves > np.median(waves)).tobytes() if np.ptp(small) > 8 else b""
    return Inspection(header, grey.dtype == np.uint16, hashlib.sha256(data).digest(), look)


def inspect_images(
    files: Sequence[Blob], where: str, max_megapixels: int
) -> list[Inspection | str]:
    """Decode each image, or say what is wrong with it. Sound ones are remembered under `where`."""

    def stamp(file: Blob) -> str:
        try:
            return file.stamp()
        except OSError:
            return str(file)

    def inspect(file: Blob) -> Inspection | str:
        try:
            return _inspect(file, max_megapixels)
        except UnreadableImageError as error:
            return str(error)

    key, stamps = f"images/{max_megapixels}/{where}", [stamp(file) for file in files]
    known = cache.load(key, dict[str, Inspection]) or {}
    new = {mark: file for mark, file in zip(stamps, files, strict=True) if mark not in known}
    marks = list(new)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for start in range(0, len(marks), 5000):
            if len(marks) > 5000:
                log.info("Decoding every image, once: %d of %d.", start, len(marks))
            chunk = marks[start : start + 5000]
            known.update(zip(chunk, pool.map(inspect, map(new.__getitem__, chunk)), strict=True))
    if new:
        cache.store(key, {m: known[m] for m in stamps if isinstance(known[m], Inspection)})
    return [known[mark] for mark in stamps]
