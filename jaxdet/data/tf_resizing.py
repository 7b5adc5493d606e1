"""TensorFlow 1's resizing, which the Object Detection API kept.

Output pixel `i` reads the position `i * old / new`: there is no half-pixel shift, and no smoothing.
"""

import typing
from typing import Literal

import numpy as np

Rule = Literal["tf_bilinear", "tf_nearest", "tf_bicubic", "tf_area"]
RULES = typing.get_args(Rule)


def _positions(old: int, new: int) -> np.ndarray:
    return np.float32(old) / np.float32(new) * np.arange(new, dtype=np.float32)


def _taps(old: int, new: int, rule: str) -> tuple[np.ndarray, np.ndarray]:
    """`[taps, new]`: the pixels that each output reads along one axis, and their weights."""
    step, at = old / new, _positions(old, new)
    if rule == "tf_nearest":
        return np.floor(at)[None], np.ones((1, new))
    if rule == "tf_area":
        pixels = np.floor(at) + np.arange(int(step) + 2)[:, None]
        return pixels, (np.minimum(pixels + 1, at + step) - np.maximum(pixels, at)).clip(0) / step
    # Keys's cubic with a = -0.75, which TensorFlow looks up in a table of 1,024 steps.
    offsets = np.arange(-1, 3)[:, None]
    x = abs(np.rint(at % 1 * 1024) / 1024 - offsets)
    near, far = (1.25 * x - 2.25) * x**2 + 1, -0.75 * (((x - 5) * x + 8) * x - 4)
    return np.floor(at) + offsets, np.where(x <= 1, near, far)


def _bilinear(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """In TensorFlow's own order of operations, and so with its rounding."""

    def mixed(x: np.ndarray, axis: int, length: int) -> np.ndarray:
        at = _positions(x.shape[axis], length)
        low, high = (x.take(at.astype(int) + i, axis, mode="clip").astype("f4") for i in (0, 1))
        shares = (at % 1).repeat(x.shape[2]).reshape(length, -1) if axis else at[:, None, None] % 1
        return low + (high - low) * shares

    return mixed(mixed(image, 1, size[1]), 0, size[0])


def resize(image: np.ndarray, size: tuple[int, int], rule: str) -> np.ndarray:
    """To float32, which is never rounded to whole levels."""
    if rule == "tf_bilinear":
        return _bilinear(image, size)
    for length in size:
        pixels, weights = _taps(len(image), length, rule)
        pairs = zip(pixels.astype(int).clip(0, len(image) - 1), weights.astype("f4"), strict=True)
        image = np.swapaxes(sum(image[rows] * own[:, None, None] for rows, own in pairs), 0, 1)
    return np.ascontiguousarray(image)
