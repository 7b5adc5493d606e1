"""Geometry of `[x1, y1, x2, y2]` boxes. Leading axes broadcast."""

import math
from typing import Literal

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

Boxes = Float[Array, "... 4"]
IoUKind = Literal["iou", "giou", "diou", "ciou"]


def _ratio(numerator: Array, denominator: Array) -> Array:
    # Guard the denominator, not the result: a masked 0/0 still poisons the gradient.
    return numerator / jnp.where(denominator > 0, denominator, 1.0)


def centers_and_sizes(boxes: Boxes) -> tuple[Float[Array, "... 2"], Float[Array, "... 2"]]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]


def area(boxes: Boxes) -> Float[Array, "..."]:
    """0 for a box whose corners are inverted."""
    width, height = boxes[..., 2] - boxes[..., 0], boxes[..., 3] - boxes[..., 1]
    return jnp.maximum(width, 0) * jnp.maximum(height, 0)


def clip(boxes: Boxes, window: Float[Array, "4"]) -> Boxes:
    return jnp.clip(boxes, jnp.tile(window[:2], 2), jnp.tile(window[2:], 2))


def intersection(a: Boxes, b: Boxes) -> Float[Array, "..."]:
    """The area that two boxes share."""
    width = jnp.minimum(a[..., 2], b[..., 2]) - jnp.maximum(a[..., 0], b[..., 0])
    height = jnp.minimum(a[..., 3], b[..., 3]) - jnp.maximum(a[..., 1], b[..., 1])
    return jnp.maximum(width, 0) * jnp.maximum(height, 0)


def _hull(a: Boxes, b: Boxes) -> list[Array]:
    """The sides of the box around both. Axis by axis: a CPU is slow to sum over an axis of two."""
    return [
        jnp.maximum(a[..., i + 2], b[..., i + 2]) - jnp.minimum(a[..., i], b[..., i])
        for i in (0, 1)
    ]


def center_distance(a: Boxes, b: Boxes) -> Float[Array, "..."]:
    """Its square, over that of the diagonal of the box around both."""
    (center_a, _), (center_b, _) = centers_and_sizes(a), centers_and_sizes(b)
    (dx, dy), (hull_x, hull_y) = (center_a[..., i] - center_b[..., i] for i in (0, 1)), _hull(a, b)
    return _ratio(dx**2 + dy**2, hull_x**2 + hull_y**2)


def iou(a: Boxes, b: Boxes, kind: IoUKind = "iou") -> Float[Array, "..."]:
    """Intersection over union, 0 where both boxes are empty; or one of its penalised forms.

    GIoU is from Rezatofighi et al. (2019); DIoU and CIoU are from Zheng et al. (2020).
    """
    overlap = intersection(a, b)
    union = area(a) + area(b) - overlap
    plain = _ratio(overlap, union)
    if kind == "iou":
        return plain
    if kind == "giou":
        hull_x, hull_y = _hull(a, b)
        return plain - _ratio(hull_x * hull_y - union, hull_x * hull_y)
    distance = plain - center_distance(a, b)
    if kind == "diou":
        return distance
    if kind != "ciou":
        raise ValueError(f"'{kind}' is not one of iou, giou, diou and ciou.")
    sizes = (centers_and_sizes(boxes)[1] for boxes in (a, b))
    angle_a, angle_b = (jnp.arctan(_ratio(size[..., 0], size[..., 1])) for size in sizes)
    shape = 4 / math.pi**2 * jnp.square(angle_a - angle_b)
    return distance - lax.stop_gradient(_ratio(shape, 1 - plain + shape)) * shape


def pairwise_iou(
    a: Float[Array, "n 4"], b: Float[Array, "m 4"], kind: IoUKind = "iou"
) -> Float[Array, "n m"]:
    return iou(a[:, None], b[None], kind)


def pairwise_coverage(a: Float[Array, "n 4"], b: Float[Array, "m 4"]) -> Float[Array, "n m"]:
    """The share of each box of `b` that lies in each box of `a`."""
    return _ratio(intersection(a[:, None], b[None]), area(b)[None])
