"""Resizing an image onto the network's canvas, and taking detections back to its own pixels."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import cv2
import numpy as np

from jaxdet.data import tf_resizing
from jaxdet.data.dataset import Example
from jaxdet.data.geometry import FILL, GREY, cut_masks, on_canvas
from jaxdet.structs import Instances

ResizeMode = Literal["stretch", "keep_aspect", "letterbox", "shorter_side", "crop"]
Resample = Literal["opencv", "torchvision", "darknet"] | tf_resizing.Rule
_EXACT_FILL = (123.675, 116.28, 103.53)


def _resized(image: np.ndarray, size: tuple[int, int], resample: Resample) -> np.ndarray:
    if resample == "torchvision":  # Plain bilinear, and never rounded to whole levels.
        return cv2.resize(image.astype(np.float32), size[::-1])
    if resample == "darknet":
        return _corner_aligned(image, size)
    if resample in tf_resizing.RULES:
        return tf_resizing.resize(image, size, resample)
    # Bilinear sampling skips pixels past a factor of 2, so halve first.
    while image.shape[0] > 2 * size[0] or image.shape[1] > 2 * size[1]:
        sides = zip(image.shape[:2], size, strict=True)
        half = [have // 2 if have > 2 * want else have for have, want in sides]
        image = cv2.resize(image, half[::-1])
    return cv2.resize(image, size[::-1])


def _corner_aligned(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Darknet's resizing: bilinear, with the corner pixels' centres kept in place."""
    image = image.astype(np.float32)
    if image.shape[:2] == size:
        return image
    down, across = (np.array(image.shape[:2]) - 1) / np.maximum(np.array(size) - 1, 1)
    matrix = np.array([[across, 0, 0], [0, down, 0]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, matrix, size[::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE)


class Placement(NamedTuple):
    """Where an image lies on the network's canvas. Pairs are height then width, or y then x."""

    original: tuple[int, int]
    resized: tuple[int, int]
    offset: tuple[int, int]
    canvas: tuple[int, int]
    resample: Resample
    is_centred: bool = False
    fill: tuple[float, ...] = ()  # Empty: the colour that goes with `resample`.

    @classmethod
    def of(
        cls,
        original: tuple[int, int],
        canvas: tuple[int, int],
        mode: ResizeMode,
        resample: Resample = "opencv",
        scale: float = 0.0,
    ) -> "Placement":
        """`letterbox` pads both sides alike, and the others below and to the right.

        The image is as large as fits, unless it fits at the `scale` that is given. Under `crop` it
        is as small as covers the canvas.
        """
        if mode == "stretch":
            return cls(original, canvas, (0, 0), canvas, resample)

        def scaled(side: int) -> int:
            if resample in tf_resizing.RULES:  # In single precision, with a half going to the even.
                return round(np.float32(scale) * np.float32(side))
            return (round if resample == "opencv" else math.floor)(scale * side)

        if not scale or any(scaled(original[i]) > canvas[i] for i in (0, 1)):
            scale = (max if mode == "crop" else min)(canvas[i] / original[i] for i in (0, 1))
            scale *= 1 + 1e-12 * (resample == "darknet")  # It divides whole numbers, exactly.
        height, width = (max(1, scaled(side)) for side in original)
        offset = ((canvas[0] - height) // 2, (canvas[1] - width) // 2)
        is_centred = mode in ("letterbox", "crop")
        offset = offset if is_centred else (0, 0)
        return cls(original, (height, width), offset, canvas, resample, is_centred)

    @property
    def size(self) -> tuple[int, int]:
        """The canvas, less the padding below and to the right."""
        return self.offset[0] + self.resized[0], self.offset[1] + self.resized[1]

    def _affine(self) -> tuple[np.ndarray, np.ndarray]:
        scale = np.divide(self.resized, self.original)
        return np.tile(scale[::-1], 2), np.tile(self.offset[::-1], 2)

    def padding(self) -> Sequence[float]:
        """Its colour."""
        return self.fill or {"opencv": FILL, "torchvision": _EXACT_FILL}.get(self.resample, GREY)

    def place_image(self, image: np.ndarray) -> np.ndarray:
        (top, left), (height, width) = self.offset, self.canvas
        image = _resized(image, self.resized, self.resample)
        return on_canvas(image, -left, -top, width, height, self.padding())

    def place(self, truth: Instances) -> Instances:
        scale, shift = self._affine()
        return truth.replace(boxes=(truth.boxes * scale + shift).astype(np.float32))

    def restore(self, found: Instances) -> Instances:
        """Detections on the canvas, in the image's own pixels and without padding."""
        found, (scale, shift) = found.take(found.valid), self._affine()
        if self.resample == "darknet" and self.is_centred:  # It undoes half of an odd margin.
            shift = np.tile(np.subtract(self.canvas, self.resized)[::-1] / 2, 2)
        whole = ((found.boxes - shift) / scale).astype(np.float32)
        boxes = whole.clip(0, np.tile(np.array(self.original[::-1], np.float32), 2))
        kept = (boxes[:, 2:] > boxes[:, :2]).all(1)
        found = found.replace(boxes=boxes).take(kept)
        if found.masks is None:
            return found
        return found.replace(masks=cut_masks(found.masks, whole[kept], found.boxes))


def resize(example: Example, size: tuple[int, int], mode: ResizeMode) -> Example:
    placement = Placement.of(example.image.shape[:2], size, mode)
    truth = placement.place(example.truth).replace(areas=None)
    return Example(example.name, placement.place_image(example.image), truth)
