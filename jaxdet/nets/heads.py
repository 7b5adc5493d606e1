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
from jaxdet.parts import Count, Natural, Parts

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
        return [
            jnp.concatenate([x.reshape(len(x), -1, branch.size) for x in levels], 1, jnp.float32)
            for branch, levels in zip(self.branches, self.predict(maps, train), strict=True)
        ]


class PlainHead(Head):
    """SSD's head: one convolution per map and branch."""

    _: dataclasses.KW_ONLY
    kernel_size: KernelSize = 3

    @nn.compact
    def predict(self, maps: list[Image], train: bool) -> list[list[Image]]:
        return [
            [
                self.predictor(branch, i, f"{branch.name}{i}", self.kernel_size)(x)
                for i, x in enumerate(maps)
            ]
            for branch in self.branches
        ]


class SeparableHead(Head):
    """SSDLite's head: a depthwise block and a pointwise convolution per map and branch."""

    @nn.compact
    def predict(self, maps: list[Image], train: bool) -> list[list[Image]]:
        def level(branch: Branch, i: int, x: Image) -> Image:
            name, width = f"{branch.name}{i}", x.shape[-1]
            block = ConvBlock(
                self.style, width, groups=width, activation=nn.relu6, name=f"{name}_depthwise"
            )
            return self.predictor(branch, i, name, 1)(block(x, train))

        return [[level(branch, i, x) for i, x in enumerate(maps)] for branch in self.branches]


class SharedHead(Head):
    """RetinaNet's head: towers whose kernels all maps share. Batch norm stays per map."""

    _: dataclasses.KW_ONLY
    channels: Count = 256
    depth: Natural = 4
    kernel_size: KernelSize = 3  # Of the last convolution.
    one_tower: bool = False  # True: boxes and classes branch only at the last convolution.
    separable: bool = False
    norm: bool = True
    activation: ActivationName = "relu"

    @nn.nowrap
    def tower(self, name: str, maps: list[Image], train: bool) -> list[Image]:
        conv = functools.partial(Conv, self.style, self.channels, separable=self.separable)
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
        return [
            list(
                map(self.predictor(branch, 0, branch.name, self.kernel_size, self.separable), tower)
            )
            for branch, tower in zip(self.branches, towers, strict=True)
        ]


HEADS = Parts(plain=PlainHead, separable=SeparableHead, shared=SharedHead)
