"""Heads predict a box code and class logits for every anchor of every map.

Their rows come in the anchors' order: map, row, column, then shape within the cell.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdet.errors import UserError
from jaxdet.nets.layers import (
    ACTIVATIONS,
    ActivationName,
    BatchNorm,
    Conv,
    ConvBlock,
    Image,
    Style,
)
from jaxdet.nets.quantization import quantized
from jaxdet.parts import Count, Decay, Natural, Parts

KernelSize = Literal[1, 3, 5, 7]


class Branch(NamedTuple):
    """One thing that a head predicts per anchor."""

    name: str
    size: int
    bias: float = 0.0  # Its initial value.


class Head(nn.Module):
    style: Style
    branches: Sequence[Branch]
    anchors_per_cell: Sequence[int]
    _: dataclasses.KW_ONLY
    dropout: Decay = 0.0  # Of what the class branch reads.

    @nn.nowrap
    def dropped(self, branch: Branch, x: Image, train: bool) -> Image:
        return nn.Dropout(self.dropout)(x, not train) if branch.name == "class" else x

    def predict(self, maps: list[Image], train: bool) -> list[list[Image]]:
        """For each branch, for each map, `anchors_per_cell * branch.size` channels."""
        raise NotImplementedError

    @nn.nowrap
    def predictor(
        self, branch: Branch, level: int, name: str, size: int, separable: bool = False
    ) -> Conv:
        features = self.anchors_per_cell[level] * branch.size
        init = nn.initializers.normal(0.01)
        return Conv(
            self.style,
            features,
            size,
            separable=separable,
            bias=branch.bias,
            kernel_init=init,
            name=name,
        )

    def __call__(self, maps: list[Image], train: bool) -> list[Float[Array, "b anchors size"]]:
        def joined(branch: Branch, levels: list[Image]) -> Array:
            rows = [x.reshape(len(x), -1, branch.size) for x in levels]
            return quantized(self, branch.name, jnp.concatenate(rows, 1, jnp.float32))

        return list(map(joined, self.branches, self.predict(maps, train)))


class PlainHead(Head):
    """SSD's head: one convolution per map and branch."""

    _: dataclasses.KW_ONLY
    kernel_size: KernelSize = 3

    @nn.compact
    def predict(self, maps: list[Image], train: bool) -> list[list[Image]]:
        def level(branch: Branch, i: int, x: Image) -> Image:
            last = self.predictor(branch, i, f"{branch.name}{i}", self.kernel_size)
            return last(self.dropped(branch, x, train))

        return [[level(branch, i, x) for i, x in enumerate(maps)] for branch in self.branches]


class SeparableHead(Head):
    """SSDLite's head: a depthwise block and a pointwise convolution per map and branch."""

    _: dataclasses.KW_ONLY
    kernel_size: KernelSize = 3
    norm: bool = True
    activation: ActivationName = "relu6"

    @nn.compact
    def predict(self, maps: list[Image], train: bool) -> list[list[Image]]:
        def level(branch: Branch, i: int, x: Image) -> Image:
            name, width = f"{branch.name}{i}", x.shape[-1]
            block = ConvBlock(
                self.style,
                width,
                self.kernel_size,
                groups=width,
                norm=self.norm,
                activation=ACTIVATIONS[self.activation],
                name=f"{name}_depthwise",
            )
            return self.predictor(branch, i, name, 1)(block(self.dropped(branch, x, train), train))

        return [[level(branch, i, x) for i, x in enumerate(maps)] for branch in self.branches]


class SharedHead(Head):
    """RetinaNet's head: towers whose kernels all maps share. Batch norm stays per map."""

    _: dataclasses.KW_ONLY
    channels: Count = 256
    depth: Natural = 4
    kernel_size: KernelSize = 3  # Of the last convolution.
    tower_kernel_size: KernelSize = 3
    one_tower: bool = False  # True: boxes and classes branch only at the last convolution.
    separable: bool = False
    norm: bool = True
    activation: ActivationName = "relu"

    @nn.nowrap
    def tower(self, name: str, maps: list[Image], train: bool) -> list[Image]:
        conv = functools.partial(
            Conv, self.style, self.channels, self.tower_kernel_size, separable=self.separable
        )
        for layer in range(self.depth):
            maps = list(map(conv(bias=None if self.norm else 0.0, name=f"{name}{layer}"), maps))
            if self.norm:
                norms = (
                    BatchNorm(self.style, name=f"{name}{layer}_norm{i}") for i in range(len(maps))
                )
                maps = [norm(x, train) for norm, x in zip(norms, maps, strict=True)]
            maps = list(map(ACTIVATIONS[self.activation], maps))
        return maps

    @nn.compact
    def predict(self, maps: list[Image], train: bool) -> list[list[Image]]:
        if len({x.shape[-1] for x in maps}) > 1 or len(set(self.anchors_per_cell)) > 1:
            raise UserError(
                "The shared head needs maps of one width, with as many anchors in every cell. "
                "Use a pyramid as model.neck and multiscale model.anchors, or another model.head."
            )
        if self.one_tower:
            towers = [self.tower("tower", maps, train)] * len(self.branches)
        else:
            towers = [self.tower(f"{branch.name}_tower", maps, train) for branch in self.branches]

        def finish(branch: Branch, tower: list[Image]) -> list[Image]:
            last = self.predictor(branch, 0, branch.name, self.kernel_size, self.separable)
            return [last(self.dropped(branch, x, train)) for x in tower]

        return list(map(finish, self.branches, towers))


HEADS = Parts(plain=PlainHead, separable=SeparableHead, shared=SharedHead)
