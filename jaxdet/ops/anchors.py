"""Anchors in pixels. They follow from shapes alone, so they are NumPy constants to a jitted step.

Each generator takes the maps' `(rows, columns)`, their strides and the image's `(height, width)`,
and gives an array `[rows, columns, shapes, 4]` per map. An aspect ratio is width over height.
"""

import math
from collections.abc import Sequence

import numpy as np

from jaxdet.errors import UserError
from jaxdet.parts import Count, NonNegative, Parts, Positive, Positives
from jaxdet.structs import Tensor

Size = tuple[int, int]
Pair = tuple[float, float]  # Height, then width; or y, then x.


def _tile(grid: Size, stride: Pair, offset: Pair, base: Pair, shapes: Sequence[Pair]) -> np.ndarray:
    """Every `(scale, aspect ratio)` of `shapes`, around the centre of every cell."""
    scales, ratios = np.transpose(shapes)
    half = np.stack([base[1] * scales * ratios**0.5, base[0] * scales / ratios**0.5], -1) / 2
    ys, xs = (offset[axis] + stride[axis] * np.arange(grid[axis]) for axis in (0, 1))
    centers = np.stack(np.meshgrid(xs, ys), -1)[:, :, None]
    return np.concatenate([centers - half, centers + half], -1).astype(np.float32)


def _one_per_map(name: str, values: Sequence, grids: Sequence[Size], spare: int = 0) -> None:
    if values and not len(grids) <= len(values) <= len(grids) + spare:
        raise UserError(f"model.anchors.{name} has {len(values)} entries for {len(grids)} maps.")


def grid_anchors(
    grids: Sequence[Size],
    strides: Sequence[int],
    image_size: Size,
    *,
    base_size: tuple[Positive, Positive] = (256.0, 256.0),
    scales: Positives = (0.25, 0.5, 1.0, 2.0),
    aspect_ratios: Positives = (0.5, 1.0, 2.0),
    stride: tuple[Positive, Positive] | None = None,  # None: the map's.
    offset: Pair = (0.0, 0.0),
) -> list[np.ndarray]:
    """Faster R-CNN's anchors: the same shapes on every map."""
    shapes = [(scale, ratio) for ratio in aspect_ratios for scale in scales]
    return [
        _tile(grid, stride or (step, step), offset, base_size, shapes)
        for grid, step in zip(grids, strides, strict=True)
    ]


def multiscale_anchors(
    grids: Sequence[Size],
    strides: Sequence[int],
    image_size: Size,
    *,
    scale: Positive = 4.0,  # In strides.
    scales_per_octave: Count = 3,
    aspect_ratios: Positives = (0.5, 1.0, 2.0),
    center_uneven: bool = True,  # False, as in the TF API: no offset if a stride does not divide.
) -> list[np.ndarray]:
    """RetinaNet's anchors: their size is in proportion to the map's stride."""
    octave = [scale * 2 ** (k / scales_per_octave) for k in range(scales_per_octave)]
    shapes = [(size, ratio) for ratio in aspect_ratios for size in octave]
    anchors = []
    for grid, step in zip(grids, strides, strict=True):
        y, x = (step / 2 if center_uneven or side % step == 0 else 0.0 for side in image_size)
        anchors.append(_tile(grid, (step, step), (y, x), (step, step), shapes))
    return anchors


def ssd_anchors(
    grids: Sequence[Size],
    strides: Sequence[int],
    image_size: Size,
    *,
    min_scale: Positive = 0.2,  # Scales are shares of the image's shorter side.
    max_scale: Positive = 0.95,
    scales: tuple[Positive, ...] = (),  # One per map, in place of the range; one more may follow.
    aspect_ratios: Positives | tuple[Positives, ...] = (1.0, 2.0, 0.5, 3.0, 1 / 3),  # Or per map.
    between_ratio: NonNegative = 1.0,  # Of one more shape, between two scales. 0: none.
    reduce_lowest: bool = False,  # True: three fixed shapes on the first map, as in the TF API.
    base_size: tuple[Positive, Positive] = (1.0, 1.0),
    steps: tuple[tuple[Positive, Positive], ...] = (),  # Per map. Empty: spread over the image.
    offsets: tuple[Pair, ...] = (),  # Per map. Empty: half a step.
    clip: bool = False,  # True: no side is longer than the base, as in torchvision.
) -> list[np.ndarray]:
    """SSD's default boxes (Liu et al., 2016, section 2.2)."""
    ratios: Sequence = (
        aspect_ratios if isinstance(aspect_ratios[0], Sequence) else [aspect_ratios] * len(grids)
    )
    _one_per_map("scales", scales, grids, spare=1)
    for name, values in dict(aspect_ratios=ratios, steps=steps, offsets=offsets).items():
        _one_per_map(name, values, grids)
    ladder = [*(scales or np.linspace(min_scale, max_scale, len(grids))), 1.0]
    base = (base_size[0] * min(image_size), base_size[1] * min(image_size))
    anchors = []
    for i, grid in enumerate(grids):
        shapes = [(ladder[i], ratio) for ratio in ratios[i]]
        if between_ratio:
            shapes.append((math.sqrt(ladder[i] * ladder[i + 1]), between_ratio))
        if reduce_lowest and i == 0:
            shapes = [(0.1, 1.0), (ladder[0], 2.0), (ladder[0], 0.5)]
        if clip:
            sides = [(min(s * ratio**0.5, 1), min(s / ratio**0.5, 1)) for s, ratio in shapes]
            shapes = [(math.sqrt(w * h), w / h) for w, h in sides]
        step = steps[i] if steps else (image_size[0] / grid[0], image_size[1] / grid[1])
        offset = offsets[i] if offsets else (step[0] / 2, step[1] / 2)
        anchors.append(_tile(grid, step, offset, base, shapes))
    return anchors


def rounded_anchors(
    grids: Sequence[Size],
    strides: Sequence[int],
    image_size: Size,
    *,
    sizes: tuple[Positives, ...] = (),  # Per map, in pixels. Empty: one of 8 strides.
    aspect_ratios: Positives = (2.0, 1.0, 0.5),
) -> list[np.ndarray]:
    """torchvision's anchors: on whole pixels, around cell corners `image // grid` pixels apart."""
    _one_per_map("sizes", sizes, grids)
    anchors = []
    for grid, own in zip(grids, sizes or [(8 * step,) for step in strides], strict=True):
        step = image_size[0] // grid[0], image_size[1] // grid[1]
        shapes = [(size, ratio) for ratio in aspect_ratios for size in own]
        cell = _tile((1, 1), step, (0, 0), (1, 1), shapes).round()
        anchors.append(cell + _tile(grid, step, (0, 0), (0, 0), shapes))
    return anchors


def shape_ious(a: Tensor, b: Tensor) -> Tensor:
    """`[n, m]`, from widths and heights whose centres coincide. On the host or a device, as `a` is.

    `a` is `[n, 2]`; `b` is `[m, 2]`, or `[n, m, 2]` with shapes of its own for each of `a`.
    """
    shared = a[:, :1].clip(max=b[..., 0]) * a[:, 1:].clip(max=b[..., 1])
    return shared / (a[:, :1] * a[:, 1:] + b[..., 0] * b[..., 1] - shared)


def kmeans_anchors(sizes: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Widths and heights, smallest first: k-means under 1 - IoU (Redmon and Farhadi, 2017).

    It is the best of several runs, each seeded as in k-means++.
    """

    def run() -> np.ndarray:
        means = rng.choice(sizes, 1)
        while len(means) < count:
            weights = np.square(1 - shape_ious(sizes, means).max(1).astype(float)) + 1e-12
            means = np.vstack([means, rng.choice(sizes, p=weights / weights.sum())])
        for _ in range(100):
            nearest, before = shape_ious(sizes, means).argmax(1), means.copy()
            for cluster in np.unique(nearest):
                means[cluster] = sizes[nearest == cluster].mean(0)
            if (means == before).all():
                break
        return means

    best = max((run() for _ in range(5)), key=lambda means: shape_ious(sizes, means).max(1).mean())
    return best[best.prod(1).argsort()]


ANCHORS = Parts(
    grid=grid_anchors, multiscale=multiscale_anchors, ssd=ssd_anchors, rounded=rounded_anchors
)
