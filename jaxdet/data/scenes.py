"""Generated scenes: shapes of many sizes that hide one another, over clutter."""

from typing import NamedTuple

import cv2
import numpy as np


def _polygon(corners: int, inner: float = 1.0) -> np.ndarray:
    """On the unit circle, with every second corner drawn in to `inner`."""
    angles = np.linspace(0, 2 * np.pi, corners, endpoint=False)
    radii = np.where(np.arange(corners) % 2, inner, 1.0)
    return radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], -1)


_ARM = np.array([[0.28, -0.28], [0.96, -0.28], [0.96, 0.28]])
_QUARTER = np.array([[0, 1], [-1, 0]])
# Each class is a list of outlines; one inside another is a hole.
_OUTLINES = {
    "cross": [np.concatenate([_ARM @ np.linalg.matrix_power(_QUARTER, k) for k in range(4)])],
    "disc": [_polygon(48)],
    "ring": [_polygon(48), 0.55 * _polygon(48)],
    "star": [_polygon(10, inner=0.45)],
    "triangle": [_polygon(3)],
}
CLASS_NAMES = tuple(_OUTLINES)
_IMAGE_SIZES = ((192, 256), (192, 224), (168, 224), (224, 224), (208, 240))
_LEAST_VISIBLE = 0.65


class Scene(NamedTuple):
    image: np.ndarray  # uint8 `[h, w, 3]`.
    labels: list[int]
    masks: list[np.ndarray]  # bool `[h, w]`: the part of each object that shows.


def _colour(rng: np.random.Generator, value: tuple[int, int]) -> list[int]:
    hsv = np.array([[[rng.integers(180), rng.integers(60, 256), rng.integers(*value)]]], np.uint8)
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)[0, 0].tolist()


def _clutter(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    """A cloudy ground with strokes, frames and specks that belong to no class."""
    image = cv2.resize(
        rng.integers(15, 110, (4, 5, 3), np.uint8), (width, height), interpolation=cv2.INTER_CUBIC
    )
    for _ in range(rng.integers(12, 24)):
        start = rng.integers(0, (width, height))
        a, b = start.tolist(), (start + rng.integers(-50, 51, 2)).tolist()
        colour, thickness, kind = _colour(rng, (60, 220)), int(rng.integers(1, 3)), rng.random()
        if kind < 0.5:
            cv2.line(image, a, b, colour, thickness, cv2.LINE_AA)
        elif kind < 0.7:
            cv2.rectangle(image, a, b, colour, thickness)
        else:
            cv2.rectangle(image, a, (start + rng.integers(1, 7, 2)).tolist(), colour, cv2.FILLED)
    return image


def draw_scene(rng: np.random.Generator) -> Scene:
    height, width = _IMAGE_SIZES[rng.integers(len(_IMAGE_SIZES))]
    image = _clutter(rng, height, width)
    labels: list[int] = []
    masks: list[np.ndarray] = []
    whole: list[int] = []
    for _ in range(rng.integers(2, 10)):
        label, angle = int(rng.integers(len(CLASS_NAMES))), rng.uniform(0, 2 * np.pi)
        radius = np.exp(rng.uniform(np.log(11), np.log(62)))
        center = rng.uniform(0.7 * radius, np.array([width, height]) - 0.7 * radius)
        turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        outlines = [center + radius * outline @ turn for outline in _OUTLINES[CLASS_NAMES[label]]]
        cover = np.zeros((height, width), np.uint8)
        cv2.fillPoly(
            cover, [(16 * o).astype(np.int32) for o in outlines], 255, cv2.LINE_AA, shift=4
        )
        mask = cover > 127
        visible = [earlier & ~mask for earlier in masks]
        if any(
            part.sum() < _LEAST_VISIBLE * area for part, area in zip(visible, whole, strict=True)
        ):
            continue
        alpha = cover.astype(np.float32) / 255
        image = cv2.blendLinear(
            np.full_like(image, _colour(rng, (150, 256))), image, alpha, 1 - alpha
        )
        labels, masks, whole = [*labels, label], [*visible, mask], [*whole, mask.sum()]
    noisy = image + 4 * rng.standard_normal(image.shape, np.float32)
    return Scene(noisy.clip(0, 255).astype(np.uint8), labels, masks)
