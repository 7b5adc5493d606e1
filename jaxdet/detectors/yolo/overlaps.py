"""The directions in which AlexeyAB's Darknet moves a box under its IoU losses.

They are not the gradients of those losses, and the rates in cfg files are tuned to them.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdet.ops.boxes import IoUKind, centers_and_sizes

Box = Float[Array, "4"]


def _spans(box: Box, wanted: Box) -> tuple[Array, Array, Array]:
    """The sides of the overlap, negative where there is none; of the hull; and the union."""
    shared = jnp.minimum(box[2:], wanted[2:]) - jnp.maximum(box[:2], wanted[:2])
    hull = jnp.maximum(box[2:], wanted[2:]) - jnp.minimum(box[:2], wanted[:2])
    areas = sum((b[2] - b[0]) * (b[3] - b[1]) for b in (box, wanted))
    return shared, hull, areas - shared[0] * shared[1]


def direction(box: Box, wanted: Box, kind: IoUKind) -> Float[Array, "4"]:
    """For the centre's x and y, and for the width and height."""

    def overlap(box: Box) -> Array:
        shared, hull, union = _spans(box, wanted)
        iou = (shared > 0).all() * shared[0] * shared[1] / union
        return iou + union / (hull[0] * hull[1]) if kind == "giou" else iou

    near, far = jax.grad(overlap)(box).reshape(2, 2)
    move, grow = near + far, far - near
    if kind in ("diou", "ciou"):
        (center, size), (target, shape) = centers_and_sizes(box), centers_and_sizes(wanted)
        shared, hull, union = _spans(box, wanted)
        diagonal, distance = hull @ hull, (target - center) @ (target - center)
        out_near, out_far = 1.0 * (box[:2] < wanted[:2]), 1.0 * (box[2:] > wanted[2:])
        pull = hull * distance / diagonal**2
        move += 2 * (target - center) / diagonal - 2 * (out_far - out_near) * pull
        grow += (out_far + out_near) * pull
    if kind == "ciou":
        turn = jnp.arctan2(shape[0], shape[1]) - jnp.arctan2(size[0], size[1])
        unlike = 4 / math.pi**2 * turn**2
        weight = unlike / (1 - shared[0] * shared[1] / union + unlike + 1e-6)
        grow += weight * 8 / math.pi**2 * turn * jnp.stack([size[1], -size[0]])
    return jnp.nan_to_num(jnp.concatenate([move, grow]), posinf=0, neginf=0)
