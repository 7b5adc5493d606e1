"""COCO's `segmentation`, in the forms that writers give it."""

from typing import Any

import hotcoco
import numpy as np

from jaxdet.data.images import Size
from jaxdet.data.masks import Mask


def polygon_area(points: np.ndarray) -> float:
    x, y = (points - points[0]).T
    return abs(x[:-1] @ y[1:] - x[1:] @ y[:-1]) / 2


def as_mask(outline: Any, size: Size) -> tuple[Mask | None, int]:
    """With the number of polygons left out as too short. `ValueError` if it is damaged."""
    if not outline:
        return None, 0
    try:
        if isinstance(outline, dict):
            rle = {"size": outline["size"], "counts": outline["counts"]}
            if all(size) and tuple(rle["size"]) != size:
                raise ValueError("it is not of its image's size")
            hotcoco.mask.area(rle)  # Which checks the run lengths.
            return rle, 0
        is_one = all(not isinstance(part, list) or len(part) == 2 for part in outline)
        parts = [np.array(part, float).ravel() for part in ([outline] if is_one else outline)]
    except (KeyError, TypeError, OverflowError) as error:
        raise ValueError("it is neither polygons nor RLE") from error
    if not all((abs(part) < 1e12).all() for part in parts):
        raise ValueError("a coordinate is not a number")
    polygons = [part[: len(part) // 2 * 2].reshape(-1, 2) for part in parts if len(part) >= 6]
    return polygons or None, sum(0 < len(part) < 6 for part in parts)
