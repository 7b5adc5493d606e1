"""The box coder of R-CNN and SSD: `[dx, dy, log dw, log dh]` from an anchor, times scales."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdet.ops.boxes import Boxes, centers_and_sizes

Scales = tuple[float, float, float, float]
SSD_SCALES = (10.0, 10.0, 5.0, 5.0)


def encode_boxes(
    boxes: Boxes, anchors: Boxes, scales: Scales = SSD_SCALES
) -> Float[Array, "... 4"]:
    (center, size), (origin, unit) = centers_and_sizes(boxes), centers_and_sizes(anchors)
    size, unit = size + 1e-8, unit + 1e-8  # Empty boxes stay finite.
    ratios = jnp.concatenate([(center - origin) / unit, size / unit], -1)
    is_size = jnp.arange(4) >= 2  # A CPU does not vectorise a logarithm within a concatenation.
    return jnp.where(is_size, jnp.log(jnp.where(is_size, ratios, 1)), ratios) * jnp.array(scales)


def decode_boxes(
    codes: Float[Array, "... 4"],
    anchors: Boxes,
    scales: Scales = SSD_SCALES,
    max_growth: float = 1000 / 16,
) -> Boxes:
    """The inverse of `encode_boxes`. `max_growth` keeps a wild code from overflowing."""
    origin, unit = centers_and_sizes(anchors)
    codes = codes / jnp.array(scales)
    center = origin + codes[..., :2] * unit
    half = jnp.exp(jnp.minimum(codes[..., 2:], math.log(max_growth))) * unit / 2
    return jnp.concatenate([center - half, center + half], -1)
