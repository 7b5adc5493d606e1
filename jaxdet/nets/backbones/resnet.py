"""ResNet (He et al., 2016), with a bottleneck's stride on its 3x3 convolution."""

import dataclasses
import functools
import math
from typing import Literal

import flax.linen as nn

from jaxdet.nets.backbones.base import Backbone, FeatureMap
from jaxdet.nets.layers import ConvBlock, Image, Style, Window, max_pool
from jaxdet.parts import Count

_BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}


class _Residual(nn.Module):
    style: Style
    width: int
    stride: int
    dilations: tuple[int, ...]  # Up to the strided convolution, and after it.
    bottleneck: bool

    @nn.compact
    def __call__(self, x: Image, train: bool) -> Image:
        block = functools.partial(ConvBlock, self.style)
        if self.bottleneck:
            y = block(self.width, 1, name="unit1")(x, train)
            y = block(self.width, 3, self.stride, self.dilations[0], name="unit2")(y, train)
            y = block(4 * self.width, 1, activation=None, name="unit3")(y, train)
        else:
            y = block(self.width, 3, self.stride, self.dilations[0], name="unit1")(x, train)
            y = block(self.width, 3, 1, self.dilations[1], activation=None, name="unit2")(y, train)
        if self.stride > 1 or x.shape[-1] != y.shape[-1]:
            x = block(y.shape[-1], 1, self.stride, activation=None, name="shortcut")(x, train)
        return nn.relu(x + y)


class ResNet(Backbone):
    _: dataclasses.KW_ONLY
    depth: Literal[18, 34, 50, 101] = 50
    # Of stages 3 to 5. A stride of 1 with a dilation keeps both the resolution and the field.
    strides: tuple[Literal[1, 2], Literal[1, 2], Literal[1, 2]] = (2, 2, 2)
    dilations: tuple[Count, Count, Count] = (1, 1, 1)

    @nn.compact
    def stage(self, level: int, x: Image, train: bool) -> dict[str, FeatureMap]:
        if level == 1:
            return {"c1": FeatureMap(ConvBlock(self.style, 64, 7, 2, name="stem")(x, train), 2)}
        if level == 2:
            x = max_pool(x, Window(3, 2, padding=self.style.padding), self.style)
        strides, dilations = (1, *self.strides)[: level - 1], (1, 1, *self.dilations)[:level]
        for i in range(_BLOCKS[self.depth][level - 2]):
            window = (1, dilations[-1:] * 2) if i else (strides[-1], dilations[-2:])
            name = f"layer{level - 1}_{i}"
            x = _Residual(self.style, 16 * 2**level, *window, self.depth >= 50, name=name)(x, train)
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
