"""A small dense network that learns from scratch in minutes on a CPU."""

import dataclasses

import flax.linen as nn

from jaxdet.nets.backbones.base import Backbone, FeatureMap
from jaxdet.nets.layers import ConvBlock, Image
from jaxdet.parts import Count, Natural


class Small(Backbone):
    """A stem over 4x4 patches; then, per stage, a strided 3x3 and residual 3x3 convolutions."""

    _: dataclasses.KW_ONLY
    widths: tuple[Count, Count, Count, Count] = (16, 32, 64, 96)  # Of c2 to c5.
    depths: tuple[Natural, Natural, Natural, Natural] = (0, 1, 1, 1)  # Residual convolutions.

    @nn.compact
    def stage(self, level: int, x: Image, train: bool) -> dict[str, FeatureMap]:
        if level == 1:
            return {}
        width = self.widths[level - 2]
        if level == 2:
            x = ConvBlock(self.style, width, 4, 4, padding="same", name="stem")(x, train)
        else:
            x = ConvBlock(self.style, width, stride=2, name=f"down{level}")(x, train)
        for i in range(self.depths[level - 2]):
            x += ConvBlock(self.style, width, name=f"block{level}_{i}")(x, train)
        return {f"c{level}": FeatureMap(x, 2**level)}
