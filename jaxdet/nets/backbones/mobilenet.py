"""MobileNet V1 (Howard et al., 2017) and V2 (Sandler et al., 2018)."""

import dataclasses
import functools

import flax.linen as nn

from jaxdet.errors import UserError
from jaxdet.nets.backbones.base import Backbone, FeatureMap
from jaxdet.nets.layers import ACTIVATIONS, ActivationName, ConvBlock, Image, Style
from jaxdet.parts import Count, Names, Positive

# Per stage, runs of (channels, blocks). The first block of stages 2 to 5 has stride 2.
_V1 = {1: [(64, 1)], 2: [(128, 2)], 3: [(256, 2)], 4: [(512, 6)], 5: [(1024, 2)]}
_V2 = {1: [(16, 1)], 2: [(24, 2)], 3: [(32, 3)], 4: [(64, 4), (96, 3)], 5: [(160, 3), (320, 1)]}


def scaled_width(channels: int, width: float) -> int:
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


V1_BLOCKS, V2_BLOCKS = (
    {name: channels for level in table for name, channels, _ in _blocks(table, level)}
    for table in (_V1, _V2)
)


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
    activation: ActivationName
    expansion: int = 1
    linear: bool = False
    skip: bool = False  # Where the shapes allow one.

    @nn.compact
    def __call__(self, x: Image, train: bool) -> tuple[Image, Image]:
        """The output, and the expanded input."""
        block = functools.partial(ConvBlock, self.style, activation=ACTIVATIONS[self.activation])
        wide = x.shape[-1] * self.expansion
        expanded = block(wide, 1, name="expand")(x, train) if self.expansion > 1 else x
        y = block(wide, 3, self.stride, groups=wide, name="depthwise")(expanded, train)
        activation = None if self.linear else ACTIVATIONS[self.activation]
        y = block(self.features, 1, activation=activation, name="project")(y, train)
        residual = self.skip and self.stride == 1 and x.shape[-1] == self.features
        return x + y if residual else y, expanded


class _MobileNet(Backbone):
    _: dataclasses.KW_ONLY
    width: Positive = 1.0
    widths: tuple[Count, ...] = ()  # In its place: the stem's, each block's, and V2's last.
    activation: ActivationName = "relu6"

    @nn.nowrap
    def channels(self, usual: dict[str, int]) -> dict[str, int]:
        if self.widths and (len(self.widths), self.width) != (len(usual), 1):
            raise UserError(f"model.backbone: give {len(usual)} `widths`, or else a `width`.")
        return dict(zip(usual, self.widths, strict=True)) if self.widths else usual

    @nn.nowrap
    def block(self, name: str, features: int, size: int, stride: int) -> ConvBlock:
        activation = ACTIVATIONS[self.activation]
        return ConvBlock(self.style, features, size, stride, activation=activation, name=name)


class MobileNetV1(_MobileNet):
    _: dataclasses.KW_ONLY
    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)

    @nn.compact
    def stage(self, level: int, x: Image, train: bool) -> dict[str, FeatureMap]:
        usual = {"stem": 32, **V1_BLOCKS}
        widths = self.channels({name: scaled_width(n, self.width) for name, n in usual.items()})
        if level == 1:
            x = self.block("stem", widths["stem"], 3, 2)(x, train)
        for name, _, stride in _blocks(_V1, level):
            x, _ = _Block(self.style, widths[name], stride, self.activation, name=name)(x, train)
        return {f"c{level}": FeatureMap(x, 2**level)}

    @nn.nowrap
    def timm_name(self, layer: str) -> str:
        return _timm_name(layer, expands=False)


class MobileNetV2(_MobileNet):
    """Also offers `c4_expanded`, the expansion that opens stage 5, which SSDLite reads."""

    _: dataclasses.KW_ONLY
    no_skip: Names = ()  # Blocks that go without their skip connection.

    @nn.compact
    def stage(self, level: int, x: Image, train: bool) -> dict[str, FeatureMap]:
        usual = {name: scaled_width(n, self.width) for name, n in {"stem": 32, **V2_BLOCKS}.items()}
        widths, maps = self.channels(usual | {"top": scaled_width(1280, max(self.width, 1))}), {}
        if level == 1:
            x = self.block("stem", widths["stem"], 3, 2)(x, train)
        for name, _, stride in _blocks(_V2, level):
            expansion, skip = 1 if level == 1 else 6, name not in self.no_skip
            x, expanded = _Block(
                self.style, widths[name], stride, self.activation, expansion, True, skip, name=name
            )(x, train)
            if (level, stride) == (5, 2):
                maps["c4_expanded"] = FeatureMap(expanded, 16)
        if level == 5:
            x = self.block("top", widths["top"], 1, 1)(x, train)
        return maps | {f"c{level}": FeatureMap(x, 2**level)}

    @nn.nowrap
    def timm_name(self, layer: str) -> str:
        return _timm_name(layer, expands=not layer.startswith("block0_"))
