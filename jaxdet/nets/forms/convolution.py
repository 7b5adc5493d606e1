"""A convolution, and the forms of it among which `cpu_form` chooses."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxdet.nets.forms import winograd
from jaxdet.nets.forms.normalization import channel_sums
from jaxdet.nets.forms.window import Image, Window

_MIN_WIDTH = 8  # On a thinner input, a dense convolution gains nothing from matrix products.
_RUN = 4  # Pixels of such an input that are taken together.
_MAX_ELEMENTS = 2**24  # A kernel's gradient copies so much of a batch at a time.
_TILE = 4  # The side of Winograd's tiles.
_WORTH_WINOGRAD = 2**26  # Products of one tap.


def plain(x: Image, kernel: Float[Array, "k k i o"], window: Window) -> Image:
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
    sums = channel_sums([tap * dy.astype(jnp.float32) for tap in window.taps(x)])
    dkernel = jnp.stack(sums, dtype=kernel.dtype).reshape(kernel.shape)
    return _multiply_add(spread, kernel[::-1, ::-1], back), dkernel


@_with_gradient(_depthwise_gradient)
def depthwise(x: Image, kernel: Array, window: Window) -> Image:
    """A multiply-add per tap."""
    return _multiply_add(x, kernel, window)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _product(x: Float[Array, "n i"], weights: Float[Array, "i o"], dtype: str) -> Array:
    return jnp.dot(x.astype(dtype), weights.astype(dtype), preferred_element_type=jnp.float32)


def _product_gradient(dtype: str, saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    """The narrower of `x` and `dy` is the one to transpose. The barrier makes XLA keep to that."""
    x, weights = saved
    dweights = x.T @ dy if x.shape[1] <= dy.shape[1] else lax.optimization_barrier(dy.T @ x).T
    return _product(dy, weights.T, dtype).astype(x.dtype), dweights.astype(weights.dtype)


_product.defvjp(lambda x, w, dtype: (_product(x, w, dtype), (x, w)), _product_gradient)


def _per_tap(x: Image, kernel: Array, window: Window, dtype: str = "float32") -> Image:
    """A matrix product per tap; so just one for a 1x1 convolution."""
    taps, weights = window.taps(x), kernel.reshape(-1, *kernel.shape[2:])
    terms = [
        _product(tap.reshape(-1, len(weight)), weight, dtype)
        for tap, weight in zip(taps, weights, strict=True)
    ]
    return functools.reduce(jnp.add, terms).astype(x.dtype).reshape(*taps[0].shape[:3], -1)


def _per_tap_in_bfloat16(x: Image, kernel: Array, window: Window) -> Image:
    return _per_tap(x, kernel, window, "bfloat16")


def _unstrided_gradient(x: Image, kernel: Array, window: Window, dy: Image) -> tuple[Image, Array]:
    (k, _, inputs, outputs), reach = kernel.shape, window.offsets[-1]
    margins = [(reach - before, reach - after) for before, after in window.pads(x)]
    dx = plain(dy, kernel[::-1, ::-1].swapaxes(2, 3), window._replace(padding=tuple(margins)))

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
def _unstrided(x: Image, kernel: Array, window: Window) -> Image:
    """The plain convolution at stride 1, with its gradients written out."""
    return plain(x, kernel, window)


def _canonical_gradient(x: Image, kernel: Array, window: Window, dy: Image) -> tuple[Image, Array]:
    """Both gradients as convolutions in the one layout that a CPU runs fast.

    XLA finds that layout by itself, but not inside a loop, such as that of gradient accumulation.
    """
    spread, back = _spread(dy, x, window)
    swapped = Window(kernel.shape[0], window.dilation, window.stride, "valid")
    sums = plain(window.pad(x).swapaxes(0, 3), dy.transpose(1, 2, 0, 3), swapped)
    dkernel = sums[:, : window.size, : window.size].transpose(1, 2, 0, 3)
    return plain(spread, kernel[::-1, ::-1].swapaxes(2, 3), back), dkernel


@_with_gradient(_canonical_gradient)
def _canonical(x: Image, kernel: Array, window: Window) -> Image:
    return plain(x, kernel, window)


def _stem(x: Image, kernel: Array, window: Window) -> Image:
    """A product over runs of pixels, since the few channels of one fill no vector."""
    (b, _, w, c), (rows, (left, right)) = x.shape, window.pads(x)
    size, stride = window.size, window.stride
    width, count = (w + left + right - size) // stride + 1, _RUN // stride
    runs, span = -(-width // count), _RUN - stride + size  # A run's outputs see `span` pixels.
    reached = -(-span // _RUN)
    margins = [(0, 0), rows, (c * left, c * (_RUN * (runs + reached) - w - left))]
    x = jnp.pad(x.reshape(b, -1, w * c), margins).reshape(b, -1, runs + reached, _RUN * c)
    taps = [
        row[:, :, i : i + runs, : (span - _RUN * i) * c]
        for row in window.slide(x, 1)
        for i in range(reached)
    ]
    shifts = [[(0, 0), (i, span - size - i), (0, 0), (0, 0)] for i in range(0, _RUN, stride)]
    weights = jnp.concatenate([jnp.pad(kernel, shift) for shift in shifts], -1)
    weights = weights.reshape(size * span * c, -1)
    y = jnp.concatenate(taps, -1).reshape(-1, len(weights)) @ weights
    return y.reshape(b, -1, runs * count, kernel.shape[-1])[:, :, :width]


def _winograd_gradient(x: Image, kernel: Array, window: Window, dy: Image) -> tuple[Image, Array]:
    # Without the barrier, XLA keeps the forward pass's tiles, which are over twice as large as `x`.
    x, kernel, dy = lax.optimization_barrier((x, kernel, dy))
    flipped = winograd.transformed(kernel[::-1, ::-1].swapaxes(2, 3), _TILE)
    return winograd.conv(dy, flipped), winograd.kernel_gradient(x, dy, _TILE)


@_with_gradient(_winograd_gradient)
def _winograd(x: Image, kernel: Array, window: Window) -> Image:
    return winograd.conv(x, winograd.transformed(kernel, _TILE))


def _suits_winograd(x: Image, kernel: Array, window: Window) -> bool:
    """The products that it saves must outweigh its sums, its padding and its compilation."""
    is_usual = window[:3] == (3, 1, 1) and window.pads(x) == [(1, 1)] * 2 and x.dtype == "float32"
    is_large = x.size * kernel.shape[3] >= _WORTH_WINOGRAD and x.size // x.shape[3] >= 1024
    return is_usual and is_large and min(kernel.shape[2:]) >= 64 and min(x.shape[1:3]) >= 3 * _TILE


def _patches(x: Image, kernel: Array, window: Window) -> Image:
    """One matrix product, for windows that tile the image."""
    x, k = window.pad(x), window.size
    b, rows, columns = len(x), x.shape[1] // k, x.shape[2] // k
    patches = x[:, : rows * k, : columns * k].reshape(b, rows, k, columns, -1).swapaxes(2, 3)
    weights = kernel.reshape(-1, kernel.shape[-1])
    return (patches.reshape(-1, len(weights)) @ weights).reshape(b, rows, columns, -1)


def cpu_form(
    x: Image, kernel: Array, window: Window, in_bfloat16: bool = False
) -> Callable[..., Image] | None:
    """The fastest form of this convolution on a CPU, unless that is the plain one."""
    inputs, outputs = kernel.shape[2:]
    per_tap = _per_tap_in_bfloat16 if in_bfloat16 else _per_tap
    if inputs != x.shape[-1]:
        return depthwise if (inputs, outputs) == (1, x.shape[-1]) else None
    if window.size == 1:
        return per_tap
    if window.size == window.stride and window.dilation == 1:
        return _patches
    if inputs < _MIN_WIDTH:
        return _stem if window.dilation == 1 and window.stride <= 2 else _canonical
    if _suits_winograd(x, kernel, window):
        return _winograd
    return _unstrided if window.stride == 1 else per_tap
