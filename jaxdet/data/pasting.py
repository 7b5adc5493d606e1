"""Laying predicted masks over their boxes, in the pixels of the image."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

import cv2
import hotcoco
import numpy as np

from jaxdet.data.images import Size
from jaxdet.data.masks import Rle

if TYPE_CHECKING:
    from jaxdet.structs import Instances

PasteRule = Literal["exact", "torchvision"]


class Patch(NamedTuple):
    """A mask, by the window of the image in which it lies; so its cost follows its own size."""

    left: int
    top: int
    inside: np.ndarray  # bool `[h, w]`.

    @property
    def window(self) -> tuple[slice, slice]:
        height, width = self.inside.shape
        return slice(self.top, self.top + height), slice(self.left, self.left + width)

    def rle(self, size: Size) -> Rle:
        """COCO's run lengths, which go down each column of the image in turn."""
        x, y = np.nonzero(np.diff(self.inside.T, prepend=False, append=False))
        edges, repeats = np.unique((self.left + x) * size[0] + self.top + y, return_counts=True)
        edges = edges[(repeats == 1) & (edges < size[0] * size[1])]  # A run may pass into the next.
        counts = np.diff([0, *edges.tolist(), size[0] * size[1]]).tolist()
        packed = hotcoco.mask.frPyObjects({"size": list(size), "counts": counts}, *size)
        return {"size": list(size), "counts": packed["counts"].decode()}


def _patch(square: np.ndarray, box: np.ndarray, size: Size, rule: PasteRule) -> Patch:
    side = len(square) + 2
    margin = (box[2:] - box[:2]) / len(square)
    start, end = box[:2] - margin, box[2:] + margin  # The square gains a border of zeros.
    if rule == "torchvision":  # It cuts both ends to whole pixels, and counts the last one in.
        start, end = np.trunc(start), np.trunc(end) + 1
    left, top = corner = np.floor(start).clip(0, size[::-1]).astype(int)
    width, height = np.ceil(end).clip(0, size[::-1]).astype(int) - corner
    if min(width, height) <= 0 or min(end - start) <= 0:
        return Patch(0, 0, np.zeros((0, 0), bool))
    step = side / (end - start)
    values = cv2.warpAffine(
        np.pad(square.astype(np.float32), 1),
        np.column_stack([np.diag(step), (corner + 0.5 - start) * step - 0.5]),
        (width, height),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    return Patch(int(left), int(top), values > 127.5)


def patches(rows: "Instances", size: Size, rule: PasteRule = "exact") -> Iterator[Patch]:
    """Each row's mask: the pixels at whose centres its square is over a half."""
    pairs = zip(rows.masks, rows.boxes.astype(np.float64), strict=True)
    return (_patch(square, box, size, rule) for square, box in pairs)
