"""Darknet's layers. Each is a function of its place in the network and of the output before it.

Their settings have Darknet's names and defaults. Every output is `[b, h, w, c]`.
"""

from collections.abc import Callable, Sequence
from typing import Annotated, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import pydantic
from jaxtyping import Array

from jaxdet.errors import UserError
from jaxdet.nets.forms import winograd
from jaxdet.nets.forms.storing import relu
from jaxdet.nets.forms.window import Image, Window
from jaxdet.nets.layers import BatchNorm, Style, conv, max_pool
from jaxdet.nets.quantization import quantized, straight_through
from jaxdet.parts import Count, Decay, Natural, OneOrMany, Positive


def _mish(x: Array) -> Array:
    """`x * tanh(softplus(x))`, with one exponential."""
    grown = jnp.exp(jnp.minimum(x, 20))
    grown *= grown + 2
    return x * (grown / (grown + 2))


ActivationName = Literal[
    "linear", "leaky", "relu", "relu6", "elu", "logistic", "tanh", "hardtan", "mish", "swish"
]
ACTIVATIONS: dict[ActivationName, Callable[[Array], Array]] = {
    "linear": lambda x: x,
    "leaky": lambda x: jnp.where(x > 0, x, 0.1 * x),
    "relu": relu,
    "relu6": nn.relu6,
    "elu": nn.elu,
    "logistic": nn.sigmoid,
    "tanh": jnp.tanh,
    "hardtan": nn.hard_tanh,
    "mish": _mish,
    "swish": nn.swish,
}

_NORMAL = nn.initializers.variance_scaling(2, "fan_in", "normal")
_UNIFORM = nn.initializers.variance_scaling(2 / 3, "fan_in", "uniform")  # Within sqrt(2 / inputs).


class Place(NamedTuple):
    module: nn.Module  # It owns the layer's variables.
    style: Style
    train: bool
    earlier: Sequence[Image]  # The outputs of the layers before.
    wanted: int  # The channels that the head right after it takes. 0: there is no such head.

    def output(self, layer: int) -> Image:
        """A negative number counts back from here."""
        if not -len(self.earlier) <= layer < len(self.earlier):
            raise UserError(f"it refers to layer {layer}, which is not an earlier one.")
        return self.earlier[layer]

    def channels(self, stated: int) -> int:
        if not (stated or self.wanted):
            raise UserError("only the layer before a head can leave its width to the data, as 0.")
        return stated or self.wanted


def shape_text(shape: Sequence[int]) -> str:
    """Width, height and channels, as Darknet prints them."""
    return f"{shape[-2]}x{shape[-3]}x{shape[-1]}"


def flattened(x: Image) -> Array:
    """In Darknet's order: channel, row, column."""
    return x.transpose(0, 3, 1, 2).reshape(len(x), -1)


def _window(x: Image, size: int, stride: int, before: int, after: int) -> Window:
    if min(x.shape[1:3]) + before + after < size:
        raise UserError(f"its window of {size} is larger than its input, {shape_text(x.shape)}.")
    return Window(size, stride, padding=((before, after),) * 2)


def _finish(place: Place, x: Image, batch_normalize: bool, activation: ActivationName) -> Image:
    if batch_normalize and not place.module.has_variable("params", "bias"):  # Else it is folded.
        x = BatchNorm(place.style, name="norm")(x, place.train)
    else:
        x += place.module.param("bias", nn.initializers.zeros, x.shape[-1:]).astype(x.dtype)
    return ACTIVATIONS[activation](x)


def _signs(x: Array) -> Array:
    return jnp.where(x > 0, 1, -1).astype(x.dtype)


def convolutional(
    place: Place,
    x: Image,
    *,
    filters: Natural = 1,  # 0: as many as the head after it needs.
    size: Count = 1,
    stride: Count = 1,
    pad: bool = False,  # True: `padding` is half the size.
    padding: Natural = 0,
    groups: Count = 1,
    batch_normalize: bool = False,
    activation: ActivationName = "logistic",
    binary: bool = False,
    xnor: bool = False,
) -> Image:
    """`binary` keeps a filter's signs and mean size; `xnor` also the input's signs alone.

    Both are from Rastegari et al. (2016), whose gradients pass straight through.
    """
    filters, margin = place.channels(filters), size // 2 if pad else padding
    if x.shape[-1] % groups or filters % groups:
        raise UserError(
            f"{groups} groups do not divide {x.shape[-1]} inputs and {filters} filters."
        )
    if place.module.has_variable("params", "winograd"):  # In place of a kernel, for inference.
        x = winograd.conv(x, place.module.get_variable("params", "winograd"))
        return _finish(place, x, False, activation)
    kernel = place.module.param("kernel", _NORMAL, (size, size, x.shape[-1] // groups, filters))
    if binary or xnor:
        kernel = straight_through(_signs(kernel) * abs(kernel).mean((0, 1, 2)), kernel)
    if xnor:
        x = straight_through(_signs(x), nn.hard_tanh(x))
    x = quantized(place.module, "input", x)
    x = conv(x, kernel, _window(x, size, stride, margin, margin), place.style)
    return _finish(place, x, batch_normalize, activation)


def local(
    place: Place,
    x: Image,
    *,
    filters: Count = 1,
    size: Count = 1,
    stride: Count = 1,
    pad: Natural = 0,  # In pixels.
    activation: ActivationName = "logistic",
) -> Image:
    """A convolution with other weights at each position."""
    if pad and 2 * pad + 1 != size:
        raise UserError(f"pad={pad} does not keep the size under a window of {size}.")
    x = quantized(place.module, "input", x)
    taps = jnp.stack(_window(x, size, stride, pad, pad).taps(x), 3)
    h, w = taps.shape[1:3]
    init = nn.initializers.variance_scaling(2 / 3, "fan_in", "uniform", batch_axis=(0, 1))
    kernel = place.module.param("kernel", init, (h, w, size, size, x.shape[-1], filters))
    bias = place.module.param("bias", nn.initializers.zeros, (filters * h * w,))  # Flat: no decay.
    y = jnp.einsum("bhwtc,hwtcf->bhwf", taps, kernel.reshape(h, w, size**2, -1, filters))
    return ACTIVATIONS[activation](y + bias.reshape(filters, h, w).transpose(1, 2, 0))


def connected(
    place: Place,
    x: Image,
    *,
    output: Natural = 1,  # 0: as many as the head after it needs.
    batch_normalize: bool = False,
    activation: ActivationName = "logistic",
) -> Image:
    inputs = flattened(quantized(place.module, "input", x))
    kernel = place.module.param("kernel", _UNIFORM, (inputs.shape[1], place.channels(output)))
    return _finish(place, (inputs @ kernel)[:, None, None], batch_normalize, activation)


def activation(place: Place, x: Image, *, activation: ActivationName = "linear") -> Image:
    return ACTIVATIONS[activation](x)


def batchnorm(place: Place, x: Image) -> Image:
    return _finish(place, x, True, "linear")


def maxpool(
    place: Place,
    x: Image,
    *,
    stride: Count = 1,
    size: Natural = 0,  # 0: the stride.
    padding: Annotated[int, pydantic.Field(ge=-1)] = -1,  # Of both sides together. -1: size - 1.
) -> Image:
    size = size or stride
    padding = size - 1 if padding < 0 else padding
    if padding > 2 * (size - 1):
        raise UserError(f"padding={padding} leaves windows of {size} with nothing in them.")
    before, after = padding // 2, padding - padding // 2
    unreached = min((side + padding - size) % stride for side in x.shape[1:3])  # Padding is a copy.
    return max_pool(x, _window(x, size, stride, before, max(after - unreached, 0)), place.style)


def avgpool(place: Place, x: Image) -> Image:
    return x.mean((1, 2), keepdims=True)


def reorg(place: Place, x: Image, *, stride: Count = 1, reverse: bool = False) -> Image:
    """YOLOv2's passthrough. It is not space-to-depth, and trained weights depend on its order."""
    (b, h, w, c), s = x.shape, stride
    if c % s**2 or (not reverse and (h % s or w % s)):
        raise UserError(
            f"its input, {shape_text(x.shape)}, needs sides that {s} divides and channels that "
            f"{s**2} does."
        )
    if reverse:
        x = flattened(x).reshape(b, s, s, -1, h, w).transpose(0, 3, 4, 1, 5, 2)
        return x.reshape(b, -1, h * s, w * s).transpose(0, 2, 3, 1)
    x = flattened(x).reshape(b, -1, h, s, w, s).transpose(0, 3, 5, 1, 2, 4)
    return x.reshape(b, -1, h // s, w // s).transpose(0, 2, 3, 1)


def route(
    place: Place,
    x: Image,
    *,
    layers: Annotated[tuple[int, ...], pydantic.Field(min_length=1), OneOrMany],
    groups: Count = 1,
    group_id: Natural = 0,
) -> Image:
    """The channels of earlier layers, side by side; or of each, one of `groups` equal shares."""
    parts = [place.output(layer) for layer in layers]
    listing = " and ".join(shape_text(part.shape) for part in parts)
    if len({part.shape[1:3] for part in parts}) > 1:
        raise UserError(f"it joins {listing}. Give a width and height that the strides divide.")
    if group_id >= groups or any(part.shape[-1] % groups for part in parts):
        raise UserError(f"there is no group {group_id} of {groups} in {listing}.")
    return jnp.concatenate([jnp.split(part, groups, -1)[group_id] for part in parts], -1)


def shortcut(
    place: Place,
    x: Image,
    *,
    source: int,  # A cfg's `from`.
    alpha: float = 1.0,
    beta: float = 1.0,
    activation: ActivationName = "linear",
) -> Image:
    """`alpha * x + beta * source`, where both have values. The finer one is met at intervals."""
    other = place.output(source)
    if other.shape == x.shape:
        return ACTIVATIONS[activation](alpha * x + beta * other)
    ours, theirs = max(1, x.shape[2] // other.shape[2]), max(1, other.shape[2] // x.shape[2])
    h, w, c = map(min, x.shape[1:], other.shape[1:])
    if (h - 1) * ours >= x.shape[1] or (h - 1) * theirs >= other.shape[1]:
        raise UserError(f"{shape_text(other.shape)} is not in proportion to {shape_text(x.shape)}.")
    here, there = (jnp.s_[:, : h * step : step, : w * step : step, :c] for step in (ours, theirs))
    return ACTIVATIONS[activation](x.at[here].set(alpha * x[here] + beta * other[there]))


def upsample(place: Place, x: Image, *, stride: Count = 2, scale: float = 1.0) -> Image:
    return scale * x.repeat(stride, 1).repeat(stride, 2)


def dropout(place: Place, x: Image, *, probability: Decay = 0.5) -> Image:
    return nn.Dropout(probability, deterministic=not place.train)(x)


def softmax(place: Place, x: Image, *, groups: Count = 1, temperature: Positive = 1.0) -> Image:
    logits = flattened(x).astype(jnp.float32) / temperature
    if logits.shape[1] % groups:
        raise UserError(f"{groups} groups do not divide its {logits.shape[1]} inputs.")
    return jax.nn.softmax(logits.reshape(len(x), groups, -1)).reshape(len(x), 1, 1, -1)
