"""A picture that a notebook shows, and that any other program can save."""

import os
from pathlib import Path
from typing import Self

import numpy as np

from jaxdet.viz.drawing import encode


class Picture(bytes):
    """The bytes of a PNG file."""

    @classmethod
    def of(cls, image: np.ndarray) -> Self:
        return cls(encode(image, ".png"))

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_bytes(self)

    def __repr__(self) -> str:
        return f"Picture({int.from_bytes(self[16:20])}x{int.from_bytes(self[20:24])})"

    __str__ = __repr__

    def _repr_png_(self) -> bytes:
        return bytes(self)
