"""The sliding window of a convolution or a pool."""

from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

Image = Float[Array, "b h w c"]
Padding = Literal["symmetric", "same", "valid"]


class Window(NamedTuple):
    """A square sliding window."""

    size: int
    stride: int = 1
    dilation: int = 1
    padding: Padding | tuple[tuple[int, int], ...] = "symmetric"

    @property
    def offsets(self) -> range:
        return range(0, self.size * self.dilation, self.dilation)

    def pads(self, x: Image) -> list[tuple[int, int]]:
        """Rows above and below, and columns left and right."""
        reach = self.offsets[-1]
        if isinstance(self.padding, tuple):
            return list(self.padding)
        if self.padding == "symmetric":
            return [(reach // 2, reach // 2)] * 2
        rule = self.padding.upper()
        return lax.padtype_to_pads(x.shape[1:3], [reach + 1] * 2, [self.stride] * 2, rule)

    def pad(self, x: Image, fill: float = 0.0) -> Image:
        return jnp.pad(x, [(0, 0), *self.pads(x), (0, 0)], constant_values=fill)

    def slide(self, padded: Image, axis: int) -> list[Image]:
        """What each position of the window sees as it slides along one axis."""
        length = padded.shape[axis] - self.offsets[-1]
        return [lax.slice_in_dim(padded, i, i + length, self.stride, axis) for i in self.offsets]

    def taps(self, x: Image) -> list[Image]:
        """What each position of the window sees as it slides over an image, row by row."""
        x, offsets = self.pad(x), self.offsets
        b, h, w, c = x.shape
        h, w, strides = h - offsets[-1], w - offsets[-1], (1, self.stride, self.stride, 1)
        return [
            lax.slice(x, (0, i, j, 0), (b, i + h, j + w, c), strides)
            for i in offsets
            for j in offsets
        ]
