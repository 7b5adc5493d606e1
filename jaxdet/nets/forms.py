"""Convolution, pooling and batch norm as functions: plain, and in forms that are fast on a CPU.

XLA's own depthwise convolution, kernel gradient and pooling gradient are many times slower on a CPU
than the same sums written as slices and matrix products. Those forms live here and nowhere else.
Other platforms get the plain operation, but for two forms that suit an NVIDIA GPU too.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

Image = Float[Array, "b h w c"]
Padding = Literal["symmetric", "same", "valid"]

_MIN_WIDTH = 8  # On a thinner input, a dense convolution gains nothing from matrix products.
_RUN = 4  # Pixels of such an input that are taken together.
_MAX_ELEMENTS = 2**24  # The copies that those need are made of so much of a batch at a time.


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


def plain_conv(x: Image, kernel: Float[Array, "k k i o"], window: Window) -> Image:
    """XLA's convolution. The kernel's input width sets the number of groups."""
    return lax.conv_general_dilated(
        x,
        kernel,
        window_strides=(window.stride,) * 2,
        padding=window.pads(x),
        rhs_dilation=(window.dilation,) * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // kernel.shape[2],
    )


def plain_max_pool(x: Image, window: Window) -> Image:
    return nn.max_pool(x, (window.size,) * 2, (window.stride,) * 2, window.pads(x))


def _channel_sums(terms: list[Image]) -> list[Float[Array, "c"]]:
    """The sum of each term over all but its channels, in one pass over what they are made from.

    XLA stores each product before it sums it, unless one reduction takes several at once; and it
    vectorises such a reduction only over an axis that is short enough to unroll. Ten rows are too
    many once batch norm's gradient is fused in.
    """
    b, h, w, c = terms[0].shape
    rows = max(divisor for divisor in range(1, 6) if h % divisor == 0)
    folded = [term.reshape(b, -1, rows, w, c) for term in terms]
    partial = lax.reduce(folded, [0.0] * len(terms), lambda s, t: list(map(jnp.add, s, t)), [2])
    return [part.sum((0, 1, 2)) for part in partial]


def _with_gradient(backward: Callable) -> Callable[[Callable], Callable]:
    """Give a convolution the gradient `backward(x, kernel, window, dy) -> (dx, dkernel)`."""

    def decorate(forward: Callable) -> Callable:
        custom = jax.custom_vjp(forward, nondiff_argnums=(2,))
        custom.defvjp(
            lambda x, kernel, window: (forward(x, kernel, window), (x, kernel)),
            lambda window, saved, dy: backward(*saved, window, dy),
        )
        return custom

    return decorate


def _spread(dy: Image, x: Image, window: Window) -> tuple[Image, Window]:
    """`dy` at the resolution of `x`, and the window that takes it to `dx` by a flipped kernel."""
    reach, gap = window.offsets[-1], window.stride - 1
    margins = [
        (reach - before, size + before - 1 - (count - 1) * window.stride, gap)
        for size, count, (before, _) in zip(
            x.shape[1:3], dy.shape[1:3], window.pads(x), strict=True
        )
    ]
    spread = lax.pad(dy, jnp.zeros((), dy.dtype), [(0, 0, 0), *margins, (0, 0, 0)])
    return spread, window._replace(stride=1, padding="valid")


def _multiply_add(x: Image, kernel: Array, window: Window) -> Image:
    weights = kernel.reshape(-1, kernel.shape[-1]).astype(jnp.float32)
    terms = [tap * weight for tap, weight in zip(window.taps(x), weights, strict=True)]
    return functools.reduce(jnp.add, terms).astype(x.dtype)


def _depthwise_gradient(x: Image, kernel: Array, window: Window, dy: Image) -> tuple[Image, Array]:
    spread, back = _spread(dy, x, window)
    sums = _channel_sums([tap * dy.astype(jnp.float32) for tap in window.taps(x)])
    dkernel = jnp.stack(sums, dtype=kernel.dtype).reshape(kernel.shape)
    return _multiply_add(spread, kernel[::-1, ::-1], back), dkernel


@_with_gradient(_depthwise_gradient)
def _depthwise_conv(x: Image, kernel: Array, window: Window) -> Image:
    """A multiply-add per tap."""
    return _multiply_add(x, kernel, window)


def _matmul_conv(x: Image, kernel: Array, window: Window) -> Image:
    """A matrix product per tap; so just one for a 1x1 convolution."""
    taps, weights = window.taps(x), kernel.reshape(-1, *kernel.shape[2:])
    terms = [
        jnp.dot(tap.reshape(-1, len(weight)), weight, preferred_element_type=jnp.float32)
        for tap, weight in zip(taps, weights, strict=True)
    ]
    return functools.reduce(jnp.add, terms).astype(x.dtype).reshape(*taps[0].shape[:3], -1)


def _unstrided_gradient(x: Image, kernel: Array, window: Window, dy: Image) -> tuple[Image, Array]:
    (k, _, inputs, outputs), reach = kernel.shape, window.offsets[-1]
    margins = [(reach - before, reach - after) for before, after in window.pads(x)]
    dx = plain_conv(dy, kernel[::-1, ::-1].swapaxes(2, 3), window._replace(padding=tuple(margins)))

    def products(x: Image, dy: Image) -> Array:
        # Shift `x` across and `dy` down: one product of the k copies of each holds all k * k taps.
        across = jnp.concatenate(window.slide(window.pad(x), axis=2), -1)
        down = jnp.concatenate(
            [jnp.pad(dy, [(0, 0), (i, reach - i), (0, 0), (0, 0)]) for i in window.offsets], -1
        )
        return across.reshape(-1, k * inputs).T @ down.reshape(-1, k * outputs)

    b = len(x)
    count = next((n for n in range(1, b) if b % n == 0 and x.size <= n * _MAX_ELEMENTS), b)
    if count == 1:
        total = products(x, dy)
    else:
        parts = [array.reshape(count, -1, *array.shape[1:]) for array in (x, dy)]
        total = lax.map(lambda pair: products(*pair), parts).sum(0)
    return dx, total.reshape(k, inputs, k, outputs).transpose(2, 0, 1, 3)


@_with_gradient(_unstrided_gradient)
def _unstrided_conv(x: Image, kernel: Array, window: Window) -> Image:
    """The plain convolution at stride 1, with its gradients written out."""
    return plain_conv(x, kernel, window)


def _canonical_gradient(x: Image, kernel: Array, window: Window, dy: Image) -> tuple[Image, Array]:
    """Both gradients as convolutions in the one layout that a CPU runs fast.

    XLA finds that layout by itself, but not inside a loop, such as that of gradient accumulation.
    """
    spread, back = _spread(dy, x, window)
    swapped = Window(kernel.shape[0], window.dilation, window.stride, "valid")
    sums = plain_conv(window.pad(x).swapaxes(0, 3), dy.transpose(1, 2, 0, 3), swapped)
    dkernel = sums[:, : window.size, : window.size].transpose(1, 2, 0, 3)
    return plain_conv(spread, kernel[::-1, ::-1].swapaxes(2, 3), back), dkernel


@_with_gradient(_canonical_gradient)
def _canonical_conv(x: Image, kernel: Array, window: Window) -> Image:
    """For a stem, whose few channels fill no vector. A 3x3 one is a product over runs of pixels."""
    if (window.size, window.dilation) != (3, 1) or window.stride > 2:
        return plain_conv(x, kernel, window)
    (b, _, w, c), stride, (rows, (left, right)) = x.shape, window.stride, window.pads(x)
    width, count = (w + left + right - 3) // stride + 1, _RUN // stride
    runs, span = -(-width // count), _RUN - stride + 3
    margins = [(0, 0), rows, (c * left, c * (_RUN * (runs + 1) - w - left))]
    x = jnp.pad(x.reshape(b, -1, w * c), margins).reshape(b, -1, runs + 1, _RUN * c)
    # A run's outputs see the run itself, and the start of the next.
    taps = jnp.concatenate(
        [p for r in window.slide(x, 1) for p in (r[:, :, :-1], r[:, :, 1:, : (span - _RUN) * c])],
        -1,
    )
    shifts = [[(0, 0), (i, span - 3 - i), (0, 0), (0, 0)] for i in range(0, _RUN, stride)]
    weights = jnp.concatenate([jnp.pad(kernel, shift) for shift in shifts], -1)
    y = taps.reshape(-1, 3 * span * c) @ weights.reshape(3 * span * c, -1)
    return y.reshape(b, taps.shape[1], runs * count, -1)[:, :, :width]


def plain_normalize(
    x: Image, scale: Array, bias: Array, epsilon: float
) -> tuple[Image, Array, Array]:
    """Batch norm by the batch's own mean and variance, which are returned too."""
    wide = x.astype(jnp.float32)
    mean = wide.mean((0, 1, 2))
    variance = jnp.maximum(jnp.square(wide).mean((0, 1, 2)) - jnp.square(mean), 0)
    y = (wide - mean) * (scale * lax.rsqrt(variance + epsilon)) + bias
    return y.astype(x.dtype), lax.stop_gradient(mean), lax.stop_gradient(variance)


two_pass_normalize = jax.custom_vjp(plain_normalize, nondiff_argnums=(3,))


def _normalize_forward(x: Image, scale: Array, bias: Array, epsilon: float) -> tuple[tuple, tuple]:
    y, mean, variance = plain_normalize(x, scale, bias, epsilon)
    return (y, mean, variance), (x, scale, mean, lax.rsqrt(variance + epsilon))


def _normalize_backward(
    epsilon: float, saved: tuple, cotangents: tuple
) -> tuple[Image, Array, Array]:
    """Ioffe and Szegedy (2015), section 3, in two passes."""
    (x, scale, mean, inverse), dy = saved, cotangents[0].astype(jnp.float32)
    count = x.size // x.shape[-1]
    dbias, moment = _channel_sums([dy, dy * (x - mean)])
    dx = (dy - dbias / count - (x - mean) * (moment * inverse**2 / count)) * (scale * inverse)
    return dx.astype(x.dtype), moment * inverse, dbias


two_pass_normalize.defvjp(_normalize_forward, _normalize_backward)


def _patch_conv(x: Image, kernel: Array, window: Window) -> Image:
    """One matrix product, for windows that tile the image."""
    x, k = window.pad(x), window.size
    b, rows, columns = len(x), x.shape[1] // k, x.shape[2] // k
    patches = x[:, : rows * k, : columns * k].reshape(b, rows, k, columns, -1).swapaxes(2, 3)
    weights = kernel.reshape(-1, kernel.shape[-1])
    return (patches.reshape(-1, len(weights)) @ weights).reshape(b, rows, columns, -1)


def sliced_max_pool(x: Image, window: Window) -> Image:
    """Maxima of slices, across and then down. As in XLA, the first of a tie gets the gradient."""
    x = window.pad(x, -jnp.inf)
    for axis in (2, 1):
        x = functools.reduce(lambda a, b: jnp.where(b > a, b, a), window.slide(x, axis))
    return x


def cpu_conv(x: Image, kernel: Array, window: Window) -> Callable[..., Image] | None:
    """The fastest form of this convolution on a CPU, unless that is the plain one."""
    inputs, outputs = kernel.shape[2:]
    if inputs != x.shape[-1]:
        return _depthwise_conv if (inputs, outputs) == (1, x.shape[-1]) else None
    if window.size == 1:
        return _matmul_conv
    if window.size == window.stride and window.dilation == 1:
        return _patch_conv
    if inputs < _MIN_WIDTH:
        return _canonical_conv
    return _unstrided_conv if window.stride == 1 else _matmul_conv


@functools.partial(jax.jit, static_argnums=(0, 1, 2))  # Layers of one shape are traced once.
def by_platform(cpu: Callable, plain: Callable, setting: Hashable, *arrays: Array) -> Any:
    platforms = ["cpu", "cuda"] if cpu in (_depthwise_conv, two_pass_normalize) else ["cpu"]
    tuned = dict.fromkeys(platforms, lambda *a: cpu(*a, setting))
    return lax.platform_dependent(*arrays, **tuned, default=lambda *a: plain(*a, setting))
