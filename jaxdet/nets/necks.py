"""Necks turn a backbone's maps, finest first, into the maps that a head reads."""

import dataclasses
import functools
from typing import Literal

import flax.linen as nn

from jaxdet.errors import UserError
from jaxdet.nets.backbones import FeatureMap
from jaxdet.nets.forms.storing import relu
from jaxdet.nets.layers import ACTIVATIONS, ActivationName, Conv, ConvBlock, Style, upsample
from jaxdet.parts import Count, Natural, Parts


class NoNeck(nn.Module):
    style: Style

    def __call__(self, maps: list[FeatureMap], train: bool) -> list[FeatureMap]:
        return maps


class ExtraLayers(nn.Module):
    """SSD's added stages (Liu et al., 2016): a 1x1 to half the width, then a strided 3x3."""

    style: Style
    _: dataclasses.KW_ONLY
    widths: tuple[Count, ...] = (512, 256, 256, 128)
    reduced: tuple[Count, ...] = ()  # The widths of the 1x1 convolutions. Empty: the halves.
    unpadded: Natural = 0  # This many last stages shrink by going unpadded, not by a stride.
    separable: bool = False
    norm: bool = True
    activation: ActivationName = "relu"

    @nn.compact
    def __call__(self, maps: list[FeatureMap], train: bool) -> list[FeatureMap]:
        activation = ACTIVATIONS[self.activation]
        block = functools.partial(ConvBlock, self.style, norm=self.norm, activation=activation)
        maps = list(maps)
        halves = self.reduced or [-(-width // 2) for width in self.widths]
        if len(halves) != len(self.widths):
            raise UserError("model.neck.reduced needs a number for each of `widths`, or none.")
        for i, (half, width) in enumerate(zip(halves, self.widths, strict=True)):
            strided = i < len(self.widths) - self.unpadded
            if not strided and min(maps[-1].values.shape[1:3]) < 3:
                raise UserError("data.size is too small for the unpadded stages of model.neck.")
            shrink = dict(stride=2) if strided else dict(padding="valid")
            x = block(half, 1, name=f"reduce{i}")(maps[-1].values, train)
            if self.separable:
                x = block(half, groups=half, name=f"depthwise{i}", **shrink)(x, train)
                x = block(width, 1, name=f"extra{i}")(x, train)
            else:
                x = block(width, name=f"extra{i}", **shrink)(x, train)
            maps.append(FeatureMap(x, 2 * maps[-1].stride))
        return maps


class FPN(nn.Module):
    """A feature pyramid (Lin et al., 2017), with RetinaNet's coarser levels on top."""

    style: Style
    _: dataclasses.KW_ONLY
    channels: Count = 256
    extra_levels: Natural = 2
    smooth: Literal[0, 1, 3] = 3  # The size of the convolution on each merged map. 0: none.
    extra: Literal["conv", "subsample"] = "conv"  # How an extra level halves the one below it.

    @nn.compact
    def __call__(self, maps: list[FeatureMap], train: bool) -> list[FeatureMap]:
        init = nn.initializers.variance_scaling(1, "fan_in", "uniform")
        conv = functools.partial(Conv, self.style, self.channels, kernel_init=init)
        pyramid: list[FeatureMap] = []
        merged = None
        for i, source in reversed(list(enumerate(maps))):
            lateral = conv(1, name=f"lateral{i}")(source.values)
            merged = lateral if merged is None else lateral + upsample(merged, lateral)
            x = conv(self.smooth, name=f"smooth{i}")(merged) if self.smooth else merged
            pyramid.insert(0, FeatureMap(x, source.stride))
        for i in range(self.extra_levels):
            x = pyramid[-1].values
            if self.extra == "conv":
                x = conv(3, 2, name=f"extra{i}")(relu(x) if i else x)
            else:
                x = x[:, ::2, ::2]
            pyramid.append(FeatureMap(x, 2 * pyramid[-1].stride))
        return pyramid


class FPNLite(nn.Module):
    """The TF API's pyramid: the top level is only projected, and each other ends in a block."""

    style: Style
    _: dataclasses.KW_ONLY
    channels: Count = 128
    extra_levels: Natural = 2
    separable: bool = True
    norm: bool = True
    activation: ActivationName = "relu6"
    adds_finished: bool = True  # False: a level adds the sum above it, from before its block.

    @nn.compact
    def __call__(self, maps: list[FeatureMap], train: bool) -> list[FeatureMap]:
        block = functools.partial(
            ConvBlock,
            self.style,
            self.channels,
            separable=self.separable,
            norm=self.norm,
            activation=ACTIVATIONS[self.activation],
        )
        pyramid: list[FeatureMap] = []
        above = None
        for i, source in reversed(list(enumerate(maps))):
            x = merged = Conv(self.style, self.channels, 1, name=f"lateral{i}")(source.values)
            if above is not None:
                merged = x + upsample(above, x)
                x = block(name=f"smooth{i}")(merged, train)
            above = x if self.adds_finished else merged
            pyramid.insert(0, FeatureMap(x, source.stride))
        for i in range(self.extra_levels):
            x = block(stride=2, name=f"extra{i}")(pyramid[-1].values, train)
            pyramid.append(FeatureMap(x, 2 * pyramid[-1].stride))
        return pyramid


NECKS = Parts(none=NoNeck, extra_layers=ExtraLayers, fpn=FPN, fpn_lite=FPNLite)
