"""Inception V2 (Ioffe and Szegedy, 2015), as TensorFlow's slim library has it."""

import dataclasses
from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp

from jaxdet.nets.backbones.base import Backbone, FeatureMap
from jaxdet.nets.layers import (
    ACTIVATIONS,
    ActivationName,
    BatchNorm,
    ConvBlock,
    Image,
    Style,
    Window,
    average_pool,
    conv,
    max_pool,
)
from jaxdet.nets.quantization import quantized
from jaxdet.parts import Count, Positive

# Each branch is a 1x1 convolution and then 3x3 ones, of these widths. A block of four branches
# pools before its last. One of two halves the map, and joins a pooled copy of its input to them.
_MIXED = {
    "3b": [(64,), (64, 64), (64, 96, 96), (32,)],
    "3c": [(64,), (64, 96), (64, 96, 96), (64,)],
    "4a": [(128, 160), (64, 96, 96)],
    "4b": [(224,), (64, 96), (96, 128, 128), (128,)],
    "4c": [(192,), (96, 128), (96, 128, 128), (128,)],
    "4d": [(160,), (128, 160), (128, 160, 160), (96,)],
    "4e": [(96,), (128, 192), (160, 192, 192), (96,)],
    "5a": [(128, 192), (192, 256, 256)],
    "5b": [(352,), (192, 320), (160, 224, 224), (128,)],
    "5c": [(352,), (192, 320), (192, 224, 224), (128,)],
}


class _Stem(nn.Module):
    """A separable 7x7 convolution with several filters for each input channel."""

    style: Style
    features: int

    @nn.compact
    def __call__(self, x: Image, train: bool) -> Image:
        inputs, filters = x.shape[-1], min(self.features // 3, 8)
        init = nn.initializers.variance_scaling(1, "fan_in", "uniform")
        first = self.param("depthwise_kernel", init, (7, 7, 1, inputs * filters))
        second = self.param("kernel", init, (1, 1, inputs * filters, self.features))
        # With nothing between them, the two are one dense convolution, which runs faster.
        halves = first.reshape(7, 7, inputs, filters), second.reshape(inputs, filters, -1)
        kernel = jnp.einsum("hwif,ifo->hwio", *halves, precision="highest")
        window = Window(7, 2, padding=self.style.padding)
        x = conv(quantized(self, "input", x), kernel, window, self.style)
        return BatchNorm(self.style, name="norm")(x, train)


class _Mixed(nn.Module):
    style: Style
    branches: list[tuple[int, ...]]
    block: Callable[..., ConvBlock]
    by_maximum: bool

    @nn.compact
    def __call__(self, x: Image, train: bool) -> Image:
        halves, outputs = len(self.branches) == 2, []
        window = Window(3, 1 + halves, padding=self.style.padding)
        by_maximum = halves or self.by_maximum
        pooled = max_pool(x, window, self.style) if by_maximum else average_pool(x, window)
        for branch, widths in enumerate(self.branches):
            y = pooled if branch == 3 else x
            for i, width in enumerate(widths):
                stride = window.stride if i == len(widths) - 1 else 1
                y = self.block(f"branch{branch}_{i}", width, 3 if i else 1, stride)(y, train)
            outputs.append(y)
        return jnp.concatenate(outputs + [pooled] * halves, -1)


class InceptionV2(Backbone):
    """Also offers `c4_early`, the output of the block 4c, which SSD reads."""

    _: dataclasses.KW_ONLY
    width: Positive = 1.0
    min_channels: Count = 16
    activation: ActivationName = "relu"
    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)

    @nn.compact
    def stage(self, level: int, x: Image, train: bool) -> dict[str, FeatureMap]:
        style, activation, maps = self.style, ACTIVATIONS[self.activation], {}

        def scaled(channels: int) -> int:
            return max(int(channels * self.width), self.min_channels, 3)

        def block(name: str, channels: int, size: int, stride: int = 1) -> ConvBlock:
            return ConvBlock(
                style, scaled(channels), size, stride, activation=activation, name=name
            )

        if level == 1:
            x = activation(_Stem(style, scaled(64), name="stem")(x, train))
        if level in (2, 3):
            x = max_pool(x, Window(3, 2, padding=style.padding), style)
        if level == 2:
            x = block("expand", 192, 3)(block("reduce", 64, 1)(x, train), train)
        for name in (name for name in _MIXED if name[0] == str(level)):
            x = _Mixed(style, _MIXED[name], block, name == "5c", name=f"mixed{name}")(x, train)
            if name == "4c":
                maps["c4_early"] = FeatureMap(x, 16)
        return maps | {f"c{level}": FeatureMap(x, 2**level)}
