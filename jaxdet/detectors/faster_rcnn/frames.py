"""How anchors and crops meet the edges of an image, and the padding beyond them."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int
from ml_collections import ConfigDict

from jaxdet import ops
from jaxdet.nets.layers import Image, Style, Window, max_pool
from jaxdet.ops.pooling import POOLERS


def window_of(size: Array) -> Float[Array, "4"]:
    return jnp.array([0, 0, size[1], size[0]], jnp.float32)


def placed_anchors(
    anchors: Float[Array, "n 4"], frame: Int[Array, "2"], rule: str, train: bool
) -> tuple[Float[Array, "n 4"], Bool[Array, "n"]]:
    """By `model.rpn.edge_anchors`; and which of them take part."""
    cut = ops.clip(anchors, window_of(frame))
    if rule == "keep":
        return anchors, jnp.ones(len(anchors), bool)
    if rule == "drop" and train:
        return anchors, (cut == anchors).all(1)
    return cut, ops.area(cut) > 0


def crops_of(
    maps: list[Array],
    boxes: Float[Array, "r 4"],
    frame: Int[Array, "2"],
    *,
    strides: list[int],
    pooler: ConfigDict,
    model: ConfigDict,
) -> Image:
    """Those of one image."""
    if model.roi.stretch:
        last = strides[0] * ((frame - 1) // strides[0])  # Where the map's last pixel lies.
        boxes *= jnp.tile((last / frame)[::-1], 2)
    crops = POOLERS.bind(pooler)(maps, boxes, strides)
    size, stride = model.roi.max_pool
    if size == stride == 1:
        return crops
    return max_pool(crops, Window(size, stride, padding="valid"), Style(**model.style))
