"""Mask targets, cut on the device from squares that are stretched over their own boxes."""

import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from jaxdet.ops.pooling import align_taps


def _to_pixels(ends: Float[Array, "r 2"], side: int, length: int) -> Float[Array, "r length side"]:
    """Along one axis, how each pixel of the image reads a square that lies between two ends."""
    start, end, pixels = ends[:, :1], ends[:, 1:], jnp.arange(length)
    covered = (jnp.minimum(pixels + 1, end) - jnp.maximum(pixels, start)).clip(0)
    at = ((pixels + 0.5 - start) / jnp.maximum(end - start, 1e-6) * side - 0.5).clip(0, side - 1)
    return covered[..., None] * (1 - jnp.abs(at[..., None] - jnp.arange(side))).clip(0)


def crop_masks(
    masks: UInt8[Array, "r m m"],
    boxes: Float[Array, "r 4"],
    windows: Float[Array, "r 4"],
    image_size: tuple[int, ...],
    *,
    size: int = 28,
    aligned: bool = True,
) -> Float[Array, "r size size"]:
    """The share of each cell of a window that its object covers. Mask `i` lies over box `i`.

    This is ROIAlign of the mask at the image's size, which is never made: pasting and pooling are
    each a matrix per axis, and the two are multiplied first.
    """
    rows, columns = (
        jnp.matmul(
            align_taps(windows[:, axis::2], length, size, 0, aligned).dense(length),
            _to_pixels(boxes[:, axis::2], masks.shape[-1], length),
            precision="highest",
        )
        for axis, length in zip((1, 0), image_size, strict=True)
    )
    return jnp.einsum("rih,rhw,rjw->rij", rows, masks / 255, columns, precision="highest")
