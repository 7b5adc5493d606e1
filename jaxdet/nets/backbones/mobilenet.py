"""MobileNet V1 (Howard et al., 2017) and V2 (Sandler et al., 2018)."""

import dataclasses
import functools

import flax.linen as nn

from jaxdet.nets.backbones.base import Backbone, FeatureMap
from jaxdet.nets.layers import ConvBlock, Image, Style
from jaxdet.parts import Positive

# Per stage, runs of (channels, blocks). The first block of stages 2 to 5 has stride 2.
_V1 = {1: [(64, 1)], 2: [(128, 2)], 3: [(256, 2)], 4: [(512, 6)], 5: [(1024, 2)]}
_V2 = {1: [(16, 1)], 2: [(24, 2)], 3: [(32, 3)], 4: [(64, 4), (96, 3)], 5: [(160, 3), (320, 1)]}


def _scaled(channels: int, width: float) -> int:
    """The nearest multiple of 8 that loses no more than a tenth."""
    rounded = max(8, int(channels * width + 4) // 8 * 8)
    return rounded + 8 * (rounded < 0.9 * channels * width)


def _blocks(table: dict[int, list[tuple[int, int]]], level: int) -> list[tuple[str, int, int]]:
    """The name, channels and stride of each block of a stage. Runs are numbered across stages."""
    first = sum(len(table[earlier]) for earlier in range(1, level))
    return [
        (f"block{run}_{i}", channels, 2 if level > 1 and (run, i) == (first, 0) else 1)
        for run, (channels, count) in enumerate(table[level], first)
        for i in range(count)
    ]


def _timm_name(layer: str, expands: bool) -> str:
    block, *part, kind = layer.split("/")
    if not part:
        conv, norm = {"stem": ("conv_stem", "bn1"), "top": ("conv_head", "bn2")}[block]
        return conv if kind == "conv" else norm
    convs = {"depthwise": "conv_dw", "project": "conv_pw"}
    if expands:
        convs = {"expand": "conv_pw", "depthwise": "conv_dw", "project": "conv_pwl"}
    name = convs[part[0]] if kind == "conv" else f"bn{list(convs).index(part[0]) + 1}"
    return f"blocks.{block.removeprefix('block').replace('_', '.')}.{name}"


class _Block(nn.Module):
    """V1's separable convolution or, with a linear projection, V2's inverted residual."""

    style: Style
    features: int
    stride: int
    expansion: int = 1
    linear: bool = False

    @nn.compact
    def __call__(self, x: Image, train: bool) -> tuple[Image, Image]:
        """The output, and the expanded input."""
        block = functools.partial(ConvBlock, self.style, activation=nn.relu6)
        wide = x.shape[-1] * self.expansion
        expanded = block(wide, 1, name="expand")(x, train) if self.expansion > 1 else x
        y = block(wide, 3, self.stride, groups=wide, name="depthwise")(expanded, train)
        activation = None if self.linear else nn.relu6
        y = block(self.features, 1, activation=activation, name="project")(y, train)
        residual = self.linear and self.stride == 1 and x.shape[-1] == self.features
        return x + y if residual else y, expanded


class MobileNetV1(Backbone):
    _: dataclasses.KW_ONLY
    width: Positive = 1.0
    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)

    @nn.compact
    def stage(self, level: int, x: Image, train: bool) -> dict[str, FeatureMap]:
        if level == 1:
            stem = _scaled(32, self.width)
            x = ConvBlock(self.style, stem, stride=2, activation=nn.relu6, name="stem")(x, train)
        for name, channels, stride in _blocks(_V1, level):
            x, _ = _Block(self.style, _scaled(channels, self.width), stride, name=name)(x, train)
        return {f"c{level}": FeatureMap(x, 2**level)}

    @nn.nowrap
    def timm_name(self, layer: str) -> str:
        return _timm_name(layer, expands=False)


class MobileNetV2(Backbone):
    """Also offers `c4_expanded`, the expansion that opens stage 5, which SSDLite reads."""

    _: dataclasses.KW_ONLY
    width: Positive = 1.0

    @nn.compact
    def stage(self, level: int, x: Image, train: bool) -> dict[str, FeatureMap]:
        block = functools.partial(ConvBlock, self.style, activation=nn.relu6)
        maps = {}
        if level == 1:
            x = block(_scaled(32, self.width), stride=2, name="stem")(x, train)
        for name, channels, stride in _blocks(_V2, level):
            features, expansion = _scaled(channels, self.width), 1 if level == 1 else 6
            x, expanded = _Block(self.style, features, stride, expansion, True, name=name)(x, train)
            if (level, stride) == (5, 2):
                maps["c4_expanded"] = FeatureMap(expanded, 16)
        if level == 5:
            x = block(_scaled(1280, max(self.width, 1)), 1, name="top")(x, train)
        return maps | {f"c{level}": FeatureMap(x, 2**level)}

    @nn.nowrap
    def timm_name(self, layer: str) -> str:
        return _timm_name(layer, expands=not layer.startswith("block0_"))
