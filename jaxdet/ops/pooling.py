"""Cutting a square of features out for each box, from one map or from a pyramid.

Both operations are bilinear, and so separable: each axis gives *taps*, the few rows or columns that
an output cell reads and their weights. The maps get a gradient; the boxes get none.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxdet.ops.boxes import area
from jaxdet.parts import Count, Natural, Parts, Positive

Maps = Float[Array, "h w c"] | Sequence[Float[Array, "h w c"]]
Strides = float | Sequence[float]
Crops = Float[Array, "r size size c"]


class Taps(NamedTuple):
    pixel: Int[Array, "r size t"]
    weight: Float[Array, "r size t"]

    def dense(self, length: int) -> Float[Array, "r size length"]:
        boxes, cells, _ = np.indices(self.pixel.shape, sparse=True)
        blank = jnp.zeros((*self.pixel.shape[:2], length))
        return blank.at[boxes, cells, self.pixel].add(self.weight)


def _linear(points: Float[Array, "r size s"], weight: Array, length: Array | int) -> Taps:
    """The two pixels around each point. Pixel `i` lies at `i`; those past the edges are 0."""
    low = jnp.floor(points)
    index = jnp.concatenate([low, low + 1], -1).astype(jnp.int32)
    weight = jnp.concatenate([(low + 1 - points) * weight, (points - low) * weight], -1)
    return Taps(index.clip(0, length - 1), jnp.where((index >= 0) & (index < length), weight, 0))


def align_taps(
    ends: Float[Array, "r 2"], length: Array | int, size: int, samples: int, aligned: bool
) -> Taps:
    """ROIAlign along one axis. With `samples` of 0, `length` must be a plain number."""
    start, extent = ends[:, :1, None], ends[:, 1:, None] - ends[:, :1, None]
    start, extent = (start - 0.5, extent) if aligned else (start, jnp.maximum(extent, 1))
    most = samples or -(-2 * int(length) // size)  # Enough for a box of twice the map's size.
    count = samples or jnp.ceil(extent / size).clip(1, most)
    within = jnp.arange(most)
    points = start + (jnp.arange(size)[:, None] + (within + 0.5) / count) * (extent / size)
    real = (within < count) & ((extent > 0) | (samples > 0)) & (points >= -1) & (points <= length)
    return _linear(points.clip(0, length - 1), real / count, length)


def pyramid_levels(
    boxes: Float[Array, "r 4"], strides: Sequence[float], canonical_size: float = 224.0
) -> Int[Array, "r"]:
    """Lin et al. (2017), equation 1: a box of `canonical_size` is read from stride 16."""
    wanted = 16 * jnp.sqrt(area(boxes)) / canonical_size * 2**1e-6
    return (wanted[:, None] >= jnp.array(strides[1:])).sum(1)


def _as_pyramid(maps: Maps, strides: Strides) -> tuple[list[Array], list[float]]:
    pyramid = list(map(jnp.asarray, maps if isinstance(maps, Sequence) else [maps]))
    steps = np.ravel(strides).tolist()
    if len(steps) != len(pyramid) or any(x.ndim != 3 for x in pyramid):
        raise ValueError("Give maps [h, w, c] of one image, with a stride for each.")
    return pyramid, steps


def _flattened(maps: Sequence[Array]) -> tuple[Float[Array, "pixels c"], Int[Array, "3 maps"]]:
    """All their pixels; and each map's first pixel, height and width."""
    shapes = np.array([x.shape[:2] for x in maps])
    layout = jnp.array([np.cumsum(shapes.prod(1)) - shapes.prod(1), *shapes.T])
    return jnp.concatenate([x.reshape(-1, x.shape[-1]) for x in maps]), layout


@jax.custom_vjp
def _weighted_rows(flat: Array, pixels: Int[Array, "t ..."], weights: Array) -> Array:
    """A term per tap, which XLA fuses. An axis of taps would be stored, at 16 times the result."""
    terms = (
        flat.at[rows].get(mode="promise_in_bounds") * weight[..., None]
        for rows, weight in zip(pixels, weights, strict=True)
    )
    return functools.reduce(jnp.add, terms).astype(flat.dtype)


def _scatter_rows(saved: tuple[Array, Array, Array], dy: Array) -> tuple[Array, None, None]:
    """Into one buffer. Left to JAX, each tap would fill its own copy of the pyramid."""
    flat, *taps = saved

    def add(total: Array, tap: list[Array]) -> tuple[Array, None]:
        return total.at[tap[0]].add(dy * tap[1][..., None], mode="promise_in_bounds"), None

    return lax.scan(add, jnp.zeros(flat.shape), taps)[0].astype(flat.dtype), None, None


_weighted_rows.defvjp(lambda *inputs: (_weighted_rows(*inputs), inputs), _scatter_rows)


def _gather(
    maps: list[Array],
    boxes: Array,
    strides: list[float],
    levels: Array,
    size: int | tuple[int, int],
    taps: Callable[[Array, Array, int], Taps],
) -> Crops:
    """The pyramid is flattened, so that each box reads its own level alone."""
    flat, layout = _flattened(maps)
    start, height, width = layout[:, levels, None, None]
    boxes = boxes / jnp.array(strides)[levels, None]
    tall, wide = np.broadcast_to(size, 2).tolist()
    rows, columns = taps(boxes[:, 1::2], height, tall), taps(boxes[:, ::2], width, wide)
    down, across = (jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), t) for t in (rows, columns))
    pixels = (start[:, 0] + down.pixel * width[:, 0])[:, None, :, :, None] + across.pixel[
        :, :, None
    ]
    weights = down.weight[:, None, :, :, None] * across.weight[:, :, None]
    shape = (-1, *pixels.shape[2:])
    return _weighted_rows(flat, pixels.reshape(shape), lax.stop_gradient(weights).reshape(shape))


def neighbourhoods(
    maps: Sequence[Array], cells: Int[Array, "s"], dilation: int = 1
) -> Float[Array, "s 3 3 c"]:
    """The 3x3 window around some cells, which count through all maps. It is 0 past a map's edge."""
    flat, layout = _flattened(maps)
    start, height, width = layout[:, (cells[:, None] >= layout[0, 1:]).sum(1), None, None]
    y, x = jnp.divmod(cells[:, None, None] - start, width)
    y, x = y + dilation * np.arange(-1, 2)[:, None], x + dilation * np.arange(-1, 2)
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    return flat[jnp.where(inside, start + y * width + x, 0)] * inside[..., None]


def roi_align(
    maps: Maps,
    boxes: Float[Array, "r 4"],
    strides: Strides = 1,
    *,
    size: Count = 7,
    samples: Natural = 2,
    aligned: bool = True,
    canonical_size: Positive = 224.0,
) -> Crops:
    """ROIAlign (He et al., 2017): each of `size` by `size` cells is the mean of a few samples.

    Args:
        maps: One map, or a pyramid, finest first. `boxes` are in the image's pixels.
        samples: Along each side of a cell. 0: one per pixel that the cell spans.
        aligned: False is the first implementation, which reads half a map pixel too far on.
    """
    maps, strides = _as_pyramid(maps, strides)
    boxes = lax.stop_gradient(jnp.asarray(boxes, jnp.float32))
    levels = pyramid_levels(boxes, strides, canonical_size)
    taps = functools.partial(align_taps, samples=samples, aligned=aligned)
    if samples:
        return _gather(maps, boxes, strides, levels, size, taps)
    total = jnp.zeros(())  # A cell may read any number of pixels, so its taps are a dense row.
    for level, (x, stride) in enumerate(zip(maps, strides, strict=True)):
        rows = taps(boxes[:, 1::2] / stride, x.shape[0], size).dense(x.shape[0])
        columns = taps(boxes[:, ::2] / stride, x.shape[1], size).dense(x.shape[1])
        rows *= (levels == level)[:, None, None]
        total += jnp.einsum("rih,hwc,rjw->rijc", rows, x, columns, precision="highest")
    return total.astype(maps[0].dtype)


def crop_and_resize(
    maps: Maps,
    boxes: Float[Array, "r 4"],
    strides: Strides = 1,
    *,
    size: Count | tuple[Count, Count] = 14,
    outside: Literal["zero", "blend"] = "zero",
    canonical_size: Positive = 224.0,
) -> Crops:
    """TensorFlow's pooling: evenly spaced samples, the first and last on the box's corners.

    Map pixel `i` lies at `i * stride`. A single sample is at the centre. One past the outermost
    pixels is 0 or, with `outside="blend"`, fades to 0 over a pixel.
    """
    (maps, strides), boxes = _as_pyramid(maps, strides), jnp.asarray(boxes, jnp.float32)
    levels = pyramid_levels(boxes, strides, canonical_size)

    def taps(ends: Array, length: Array, count: int) -> Taps:
        share = np.linspace(0, 1, count)[:, None] if count > 1 else np.full((1, 1), 0.5)
        points = ends[:, :1, None] * (1 - share) + ends[:, 1:, None] * share
        inside = (points >= 0) & (points <= length - 1)
        return _linear(points, inside | (outside == "blend"), length)

    return _gather(maps, boxes, strides, levels, size, taps)


POOLERS = Parts(roi_align=roi_align, crop_and_resize=crop_and_resize)
