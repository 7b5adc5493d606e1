"""A 3x3 convolution in fewer products (Lavin and Gray, 2016), at stride 1 with a pixel of padding.

A tile of 2x2 outputs takes 16 products in place of 36, and one of 4x4 takes 36 in place of 144. The
image and the kernel are evaluated as polynomials at a few points, and multiplied there.
"""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxdet.nets.forms.window import Image
from jaxdet.structs import Tensor

# Besides infinity. Those for 4 round a third as much as the usual 1 and 2.
_POINTS = {2: (0, 1, -1), 4: (0, 0.75, -0.75, 1.5, -1.5)}


@functools.cache
def _matrices(tile: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """To the points from the image, and from both axes of the kernel; and back to the outputs."""

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[tile], count, increasing=True), np.eye(count)[-1]])

    to_points = np.linalg.inv(powers(tile + 2)).T.round(12)
    from_kernel = np.kron(powers(3), powers(3))
    return to_points, from_kernel.astype(np.float32), powers(tile).T


def _mixed(matrix: np.ndarray, terms: Sequence[Array], axis: int) -> Array:
    """Each row's weighted sum of the terms, on a new axis. XLA makes that one pass."""
    rows = [[w * x for w, x in zip(row, terms, strict=True) if w] for row in matrix.tolist()]
    return jnp.stack([functools.reduce(jnp.add, row) for row in rows], axis)


def _at_points(x: Image, matrix: np.ndarray, tile: int) -> Float[Array, "points tiles c"]:
    """The matrix, along both axes of each tile and of the margin that it reads."""
    span = matrix.shape[1]
    margin = (span - tile) // 2
    x = jnp.pad(x, [(0, 0), *[(margin, margin + -side % tile) for side in x.shape[1:3]], (0, 0)])
    for new, axis in enumerate((1, 3)):
        starts = x.shape[axis] - span + 1
        x = _mixed(
            matrix, [lax.slice_in_dim(x, i, i + starts, tile, axis) for i in range(span)], new
        )
    return x.reshape(len(matrix) ** 2, -1, x.shape[-1])


def transformed(kernel: Tensor, tile: int) -> Tensor:
    """`[points, i, o]`, from `[3, 3, i, o]`, on the host or a device."""
    return (_matrices(tile)[1] @ kernel.reshape(9, -1)).reshape(-1, *kernel.shape[2:])


def conv(x: Image, kernel: Float[Array, "points i o"]) -> Image:
    (b, h, w, _), side = x.shape, math.isqrt(len(kernel))
    tile = side - 2
    to_points, _, to_outputs = _matrices(tile)
    rows, columns = -(-h // tile), -(-w // tile)
    y = (_at_points(x, to_points, tile) @ kernel).reshape(side, side, b, rows, columns, -1)
    y = _mixed(to_outputs, jnp.unstack(y, axis=1), 4)
    y = _mixed(to_outputs, jnp.unstack(y), 2)
    return y.reshape(b, rows * tile, columns * tile, -1)[:, :h, :w]


def kernel_gradient(x: Image, dy: Image, tile: int) -> Float[Array, "3 3 i o"]:
    to_points, from_kernel, to_outputs = _matrices(tile)
    both = _at_points(x, to_points, tile), _at_points(dy, to_outputs.T, tile)
    products = jnp.einsum("pti,pto->pio", *both)
    return (from_kernel.T @ products.reshape(len(products), -1)).reshape(3, 3, *products.shape[1:])
