"""A 3x3 convolution in 16 products for each four outputs, not 36 (Lavin and Gray, 2016).

It pays on a CPU once the kernel is transformed ahead, and so only in inference.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdet.nets.forms import Image

_G = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)


def transformed(kernel: np.ndarray) -> list[np.ndarray]:
    """Sixteen matrices, from a kernel `[3, 3, i, o]`."""
    return list(np.tensordot(np.kron(_G, _G), kernel.reshape(9, *kernel.shape[2:]), 1))


def _spread(x: Image, axis: int) -> list[Image]:
    """From each four pixels along an axis, at a stride of two."""
    index = (slice(None),) * axis
    a, b, c, d = (x[(*index, slice(i, x.shape[axis] - 3 + i, 2))] for i in range(4))
    return [a - c, b + c, c - b, b - d]


def _gathered(terms: Sequence[Array], axis: int) -> Array:
    """Two outputs from four products, on a new axis."""
    a, b, c, d = terms
    return jnp.stack([a + b + c, b - c - d], axis)


def conv(x: Image, matrices: Sequence[Float[Array, "i o"]]) -> Image:
    """At stride 1, with a pixel of padding."""
    b, h, w, c = x.shape
    x = jnp.pad(x, [(0, 0), (1, 1 + h % 2), (1, 1 + w % 2), (0, 0)])
    tiles = [tile for rows in _spread(x, 1) for tile in _spread(rows, 2)]
    products = [
        (tile.reshape(-1, c) @ matrix).reshape(*tile.shape[:3], -1)
        for tile, matrix in zip(tiles, matrices, strict=True)
    ]
    y = _gathered([_gathered(products[i : i + 4], 3) for i in range(0, 16, 4)], 2)
    return y.reshape(b, h + h % 2, w + w % 2, -1)[:, :h, :w]
