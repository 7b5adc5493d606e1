"""Instance masks as files hold them, and as the small squares that `Instances` holds."""

from typing import Any

import cv2
import hotcoco
import numpy as np

from jaxdet.data.images import Size

SIDE = 56

Polygons = list[np.ndarray]  # Each `[k, 2]`, x then y, in pixels.
Rle = dict[str, Any]  # COCO's run lengths: `size` and `counts`.
Mask = Polygons | Rle | np.ndarray  # The last is a bitmap of the whole image, uint8 0 or 1.


def as_bitmap(mask: Mask | None, size: Size) -> np.ndarray:
    if isinstance(mask, np.ndarray):
        return mask
    if not mask:
        return np.zeros(size, np.uint8)
    return hotcoco.mask.decode(as_rle(mask, size))


def as_rle(mask: Mask, size: Size) -> Rle:
    if isinstance(mask, list):
        # Drawing takes time and memory in proportion to the outline, even outside the image.
        outlines = [points.clip(-max(size), 2 * max(size)).ravel().tolist() for points in mask]
        return hotcoco.mask.merge(hotcoco.mask.frPyObjects(outlines, *size))
    return hotcoco.mask.encode(mask) if isinstance(mask, np.ndarray) else mask


def as_segmentation(mask: Mask, size: Size, crowd: bool) -> list[list[float]] | Rle:
    """As a COCO file holds it."""
    if isinstance(mask, list) and not crowd:
        return [points.round(4).ravel().tolist() for points in mask]
    rle = hotcoco.mask.encode(as_bitmap(mask, size))
    return {"size": list(size), "counts": rle["counts"].decode()}


def as_png(mask: Mask | None, size: Size) -> bytes:
    return cv2.imencode(".png", 255 * as_bitmap(mask, size))[1].tobytes()


def from_png(data: bytes, size: Size) -> np.ndarray | None:
    """Any value above 0 is inside. None if it is not an image of that size."""
    # The size is in the header, and is judged before any memory is spent on the pixels.
    if data[12:24] != b"IHDR" + size[1].to_bytes(4) + size[0].to_bytes(4):
        return None
    image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH)
    return None if image is None else (np.atleast_3d(image).max(2) > 0).view(np.uint8)


def over_box(mask: Mask | None, box: np.ndarray, size: Size, side: int = SIDE) -> np.ndarray:
    """uint8 `[side, side]`, 0 to 255, stretched over the box. All 0 for an object with no mask."""
    if mask is None:
        return np.zeros((side, side), np.uint8)
    # At four times the size, then averaged, so that a thin part is not stepped over.
    if isinstance(mask, list):
        fine = _drawn(mask, box, 4 * side)
    else:
        fine = _sampled(as_bitmap(mask, size), box, 4 * side)
    return cv2.resize(fine, (side, side), interpolation=cv2.INTER_AREA)


def _drawn(polygons: Polygons, box: np.ndarray, side: int) -> np.ndarray:
    square = np.zeros((side, side), np.uint8)
    for points in polygons:  # One at a time: drawn together, their overlaps would be holes.
        placed = (points - box[:2]) / (box[2:] - box[:2]) * side - 0.5
        cv2.fillPoly(square, [(16 * placed.clip(-(2**14), 2**14)).astype(np.int32)], 255, shift=4)
    return square


def _sampled(bitmap: np.ndarray, box: np.ndarray, side: int) -> np.ndarray:
    left, top = np.floor(box[:2]).astype(int)
    right, bottom = np.ceil(box[2:]).astype(int)
    window = 255 * np.ascontiguousarray(bitmap[top:bottom, left:right])
    step = (box[2:] - box[:2]) / side
    matrix = np.column_stack([np.diag(step), box[:2] - (left, top) + (step - 1) / 2])
    flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(
        window, matrix, (side, side), flags=flags, borderMode=cv2.BORDER_REPLICATE
    )
