"""Reading image files as uint8 RGB."""

import hashlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image

from jaxdet.errors import UserError

SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff"})


class UnreadableImageError(UserError):
    def __init__(self, path: Path, cause: str = "it is damaged, or is not an image") -> None:
        super().__init__(f"Cannot read {path}: {cause}.")


class Header(NamedTuple):
    stored: tuple[int, int]  # Height and width.
    displayed: tuple[int, int]  # After EXIF rotation.
    rotated: bool
    digest: bytes  # Of the whole file.


def files_under(root: Path) -> Iterator[Path]:
    """Every file that is not hidden, in a fixed order. Links are followed, but not in circles."""
    for folder, subfolders, names in os.walk(root, followlinks=True):
        above = {os.path.realpath(parent) for parent in (Path(folder), *Path(folder).parents)}
        subfolders[:] = sorted(
            name
            for name in subfolders
            if not name.startswith((".", "__MACOSX"))
            and os.path.realpath(Path(folder, name)) not in above
        )
        yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))


def decode_image(data: bytes, rotate: bool = True) -> np.ndarray | None:
    """Grey is repeated and alpha is dropped. None if the bytes are not a whole 8- or 16-bit image.

    A 16-bit image is scaled from the fewest of 8, 10, 12, 14 or 16 bits that hold its largest
    value, since cameras seldom fill the range.
    """
    flags = (
        cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | (0 if rotate else cv2.IMREAD_IGNORE_ORIENTATION)
    )
    image = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if image is None or image.dtype not in (np.uint8, np.uint16):
        return None
    if image.dtype == np.uint16:
        excess = max(0, int(image.max()).bit_length() - 8)
        image = np.right_shift(image, excess + excess % 2).astype(np.uint8)
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB)


def _header(data: bytes) -> Header:
    with Image.open(io.BytesIO(data)) as image:
        # The base method reads only the header; PNG's own would decode the pixels first.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        if image.format == "TIFF":  # Pillow and OpenCV both apply a TIFF's orientation, always.
            orientation = 1
        stored = (image.height, image.width)
    displayed = stored[::-1] if orientation in (5, 6, 7, 8) else stored
    return Header(stored, displayed, orientation in range(2, 9), hashlib.sha256(data).digest())


def _open(path: Path, rotate: bool) -> tuple[Header, np.ndarray]:
    try:
        data = path.read_bytes()
        header = _header(data)
    except Image.DecompressionBombError as error:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0) // 10**6
        raise UnreadableImageError(path, f"it has over {limit} megapixels") from error
    except (OSError, ValueError, SyntaxError) as error:
        if cause := getattr(error, "strerror", None):
            raise UnreadableImageError(path, cause) from error
        raise UnreadableImageError(path) from error
    if (image := decode_image(data, rotate)) is None:
        raise UnreadableImageError(path, "it is cut short, damaged, or not of 8 or 16 bits")
    return header, image


def check_image(path: Path) -> Header:
    """Measure an image, and prove that it decodes."""
    return _open(path, rotate=False)[0]


def read_image(path: Path, rotate: bool = True) -> np.ndarray:
    return _open(path, rotate)[1]
