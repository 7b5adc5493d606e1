"""Cropping, warping and resizing an example, with its boxes and masks."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import cv2
import numpy as np

from jaxdet.data import tf_resizing
from jaxdet.data.dataset import Example
from jaxdet.structs import Instances

ResizeMode = Literal["stretch", "keep_aspect", "letterbox", "shorter_side", "crop"]
Resample = Literal["opencv", "torchvision", "darknet"] | tf_resizing.Rule
FILL = (124, 116, 104)  # ImageNet's mean colour.
_EXACT_FILL = (123.675, 116.28, 103.53)
GREY = (127.5,) * 3  # Darknet's.


def mean_color(image: np.ndarray) -> Sequence[float]:
    return cv2.mean(image[::8])[:3]


def _on_canvas(
    image: np.ndarray, x: int, y: int, width: int, height: int, fill: Sequence[float] = ()
) -> np.ndarray:
    """A window of an image. Where it passes the edge it has `fill`, or the image's mean colour."""
    part = image[max(y, 0) : y + height, max(x, 0) : x + width]
    top, left = max(-y, 0), max(-x, 0)
    bottom, right = height - top - part.shape[0], width - left - part.shape[1]
    if not any((top, bottom, left, right)):
        return np.asarray(part)
    fill = fill or mean_color(image)
    return cv2.copyMakeBorder(part, top, bottom, left, right, cv2.BORDER_CONSTANT, value=fill)


def cut_masks(
    masks: np.ndarray, boxes: np.ndarray, clipped: np.ndarray, border: int = cv2.BORDER_REPLICATE
) -> np.ndarray:
    """Stretch the part of each mask that lies in a new box over that box."""
    masks, side = masks.copy(), masks.shape[-1]
    for row in np.flatnonzero((boxes != clipped).any(1)):
        size = boxes[row, 2:] - boxes[row, :2]
        scale = (clipped[row, 2:] - clipped[row, :2]) / size
        shift = side * (clipped[row, :2] - boxes[row, :2]) / size + (scale - 1) / 2
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        matrix = np.column_stack([np.diag(scale), shift])
        masks[row] = cv2.warpAffine(
            masks[row], matrix, (side, side), flags=flags, borderMode=border
        )
    return masks


def crop(
    example: Example,
    x: int,
    y: int,
    width: int,
    height: int,
    min_visible: float = 0.0,
    fill: Sequence[float] = (),
) -> Example:
    """Cut out a window. Where it passes the edge it has `fill`, or the image's mean colour.

    An object wholly outside it goes. One that keeps less than `min_visible` of its box becomes an
    ignore region: a sliver is neither a fair example nor background.
    """
    boxes = example.truth.boxes - np.array([x, y, x, y], np.float32)
    clipped = boxes.clip(0, np.array([width, height] * 2, np.float32))
    before, after = ((b[:, 2:] - b[:, :2]).prod(1) for b in (boxes, clipped))
    ignore = example.truth.ignored() | (after < min_visible * before)
    inside = after > 0
    truth = example.truth.replace(boxes=clipped, ignore=ignore, areas=None).take(inside)
    if truth.masks is not None:
        truth = truth.replace(masks=cut_masks(truth.masks, boxes[inside], truth.boxes))
    return Example(example.name, _on_canvas(example.image, x, y, width, height, fill), truth)


def _from_square(boxes: np.ndarray, side: int) -> np.ndarray:
    """`[n, 3, 3]`: from the pixel numbers of each box's mask to coordinates in the image."""
    step, matrices = (boxes[:, 2:] - boxes[:, :2]) / side, np.tile(np.eye(3), (len(boxes), 1, 1))
    matrices[:, [0, 1], [0, 1]], matrices[:, :2, 2] = step, boxes[:, :2] + step / 2
    return matrices


def warp(
    example: Example, matrix: np.ndarray, width: int, height: int, min_visible: float
) -> Example:
    """Move everything by an affine `[2, 3]` matrix, onto a canvas of that size.

    A new box encloses the moved mask or, where there is none, the four moved corners.
    """
    name, image, truth = example
    full, corners = np.vstack([matrix, (0, 0, 1)]), truth.boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
    moved = corners @ matrix[:, :2].T + matrix[:, 2]
    boxes, masks = np.hstack([moved.min(1), moved.max(1)]), None
    if truth.masks is not None:
        side, masks = truth.masks.shape[-1], truth.masks.copy()
        for row, onward in enumerate(full @ _from_square(truth.boxes, side)):
            if (masks[row] > 127).any():
                ys, xs = np.nonzero(masks[row] > 127)
                points = onward[:2] @ [xs, ys, np.ones(len(xs))]
                margin = abs(onward[:2, :2]).sum(1) / 2  # From a pixel's centre to its corner.
                boxes[row] = *(points.min(1) - margin), *(points.max(1) + margin)
                within = np.linalg.solve(_from_square(boxes[row][None], side)[0], onward)
                masks[row] = cv2.warpAffine(masks[row], within[:2], (side, side))
    # OpenCV puts whole numbers at the centres of pixels, and boxes put them at the edges.
    on_centres = np.column_stack([matrix[:, :2], matrix[:, 2] + (matrix[:, :2].sum(1) - 1) / 2])
    image = cv2.warpAffine(image, on_centres, (width, height), borderValue=mean_color(image))
    truth = truth.replace(boxes=boxes.astype(np.float32), masks=masks)
    return crop(Example(name, image, truth), 0, 0, width, height, min_visible)


def resize(example: Example, size: tuple[int, int], mode: ResizeMode) -> Example:
    placement = Placement.of(example.image.shape[:2], size, mode)
    truth = placement.place(example.truth).replace(areas=None)
    return Example(example.name, placement.place_image(example.image), truth)


def _corner_aligned(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Darknet's resizing: bilinear, with the corner pixels' centres kept in place."""
    image = image.astype(np.float32)
    if image.shape[:2] == size:
        return image
    down, across = (np.array(image.shape[:2]) - 1) / np.maximum(np.array(size) - 1, 1)
    matrix, flags = (
        np.array([[across, 0, 0], [0, down, 0]]),
        cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
    )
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
        window = -self.offset[1], -self.offset[0], self.canvas[1], self.canvas[0], self.padding()
        if self.resample == "torchvision":  # Plain bilinear, and never rounded to whole levels.
            image = cv2.resize(image.astype(np.float32), self.resized[::-1])
            return _on_canvas(image, *window)
        if self.resample == "darknet":
            return _on_canvas(_corner_aligned(image, self.resized), *window)
        if self.resample in tf_resizing.RULES:
            image = tf_resizing.resize(image, self.resized, self.resample)
            return _on_canvas(image, *window)
        # Bilinear sampling skips pixels past a factor of 2, so halve first.
        while image.shape[0] > 2 * self.resized[0] or image.shape[1] > 2 * self.resized[1]:
            half = [
                have // 2 if have > 2 * want else have
                for have, want in zip(image.shape, self.resized, strict=False)
            ]
            image = cv2.resize(image, half[::-1])
        return _on_canvas(cv2.resize(image, self.resized[::-1]), *window)

    def place(self, truth: Instances) -> Instances:
        scale, shift = self._affine()
        return truth.replace(boxes=(truth.boxes * scale + shift).astype(np.float32))

    def restore(self, found: Instances) -> Instances:
        """Detections on the canvas, in the image's own pixels and without padding."""
        scale, shift = self._affine()
        if self.resample == "darknet" and self.is_centred:  # It undoes half of an odd margin.
            shift = np.tile(np.subtract(self.canvas, self.resized)[::-1] / 2, 2)
        whole = ((found.boxes - shift) / scale).astype(np.float32)
        boxes = whole.clip(0, np.tile(np.array(self.original[::-1], np.float32), 2))
        kept = found.valid & (boxes[:, 2:] > boxes[:, :2]).all(1)
        found = found.replace(boxes=boxes).take(kept)
        if found.masks is None:
            return found
        return found.replace(masks=cut_masks(found.masks, whole[kept], found.boxes))
