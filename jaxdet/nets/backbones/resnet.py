"""ResNet (He et al., 2016)."""

import dataclasses
import functools
import math
from typing import Literal

import flax.linen as nn

from jaxdet.nets.backbones.base import Backbone, FeatureMap
from jaxdet.nets.forms.storing import stored
from jaxdet.nets.forms.window import Padding
from jaxdet.nets.layers import (
    ACTIVATIONS,
    ActivationName,
    ConvBlock,
    Image,
    Style,
    Window,
    max_pool,
)
from jaxdet.parts import Count

_BLOCKS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


class _Residual(nn.Module):
    style: Style
    width: int
    stride: int
    dilations: tuple[int, ...]  # Up to the strided convolution, and after it.
    bottleneck: bool
    early_stride: bool
    activations: tuple[ActivationName, ActivationName]  # Within it, and of the sum.

    @nn.compact
    def __call__(self, x: Image, train: bool) -> Image:
        inner, outer = (ACTIVATIONS[name] for name in self.activations)
        block = functools.partial(ConvBlock, self.style, activation=inner)
        if self.bottleneck:
            first, second = (self.stride, 1) if self.early_stride else (1, self.stride)
            dilation = self.dilations[1 if self.early_stride else 0]
            y = block(self.width, 1, first, name="unit1")(x, train)
            y = block(self.width, 3, second, dilation, name="unit2")(y, train)
            y = block(4 * self.width, 1, activation=None, name="unit3")(y, train)
        else:
            y = block(self.width, 3, self.stride, self.dilations[0], name="unit1")(x, train)
            y = block(self.width, 3, 1, self.dilations[1], activation=None, name="unit2")(y, train)
        if self.stride > 1 or x.shape[-1] != y.shape[-1]:
            x = block(y.shape[-1], 1, self.stride, activation=None, name="shortcut")(x, train)
        y = outer(x + y)
        # Or a CPU adds up all the stage's earlier blocks again, wherever it reads this one.
        return stored(y) if self.style.tuned else y


class ResNet(Backbone):
    _: dataclasses.KW_ONLY
    depth: Literal[18, 34, 50, 101, 152] = 50
    # Of stages 3 to 5. A stride of 1 with a dilation keeps both the resolution and the field.
    strides: tuple[Literal[1, 2], Literal[1, 2], Literal[1, 2]] = (2, 2, 2)
    dilations: tuple[Count, Count, Count] = (1, 1, 1)
    # A bottleneck's stride is on its 3x3 convolution, or in TensorFlow on the 1x1 before it. There
    # the stem is always padded alike on both sides, and the pooling by the rule `same`.
    layout: Literal["torchvision", "tensorflow"] = "torchvision"
    activation: ActivationName = "relu"
    sum_activation: ActivationName = "relu"  # After each residual sum.

    @nn.compact
    def stage(self, level: int, x: Image, train: bool) -> dict[str, FeatureMap]:
        style, is_tf = self.style, self.layout == "tensorflow"
        if level == 1:
            padding: Padding = "symmetric" if is_tf else style.padding
            activation = ACTIVATIONS[self.activation]
            stem = ConvBlock(style, 64, 7, 2, padding=padding, activation=activation, name="stem")
            return {"c1": FeatureMap(stem(x, train), 2)}
        if level == 2:
            x = max_pool(x, Window(3, 2, padding="same" if is_tf else style.padding), style)
        strides, dilations = (1, *self.strides)[: level - 1], (1, 1, *self.dilations)[:level]
        kind = self.depth >= 50, is_tf, (self.activation, self.sum_activation)
        for i in range(_BLOCKS[self.depth][level - 2]):
            stride, own = (1, dilations[-1:] * 2) if i else (strides[-1], dilations[-2:])
            name = f"layer{level - 1}_{i}"
            x = _Residual(style, 16 * 2**level, stride, own, *kind, name=name)(x, train)
        return {f"c{level}": FeatureMap(x, 4 * math.prod(strides))}

    @nn.nowrap
    def timm_name(self, layer: str) -> str:
        block, *unit, kind = layer.split("/")
        block, kind = block.replace("_", "."), "conv" if kind == "conv" else "bn"
        if block == "stem":
            return f"{kind}1"
        if unit == ["shortcut"]:
            return f"{block}.downsample.{int(kind == 'bn')}"
        return f"{block}.{kind}{unit[0][-1]}"
