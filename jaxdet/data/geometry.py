"""Cropping and warping an example, with its boxes and masks."""

from collections.abc import Sequence

import cv2
import numpy as np

from jaxdet.data.dataset import Example

FILL = (124, 116, 104)  # ImageNet's mean colour.
GREY = (127.5,) * 3  # Darknet's.


def mean_color(image: np.ndarray) -> Sequence[float]:
    return cv2.mean(image[::8])[:3]


def on_canvas(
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
    return Example(example.name, on_canvas(example.image, x, y, width, height, fill), truth)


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
