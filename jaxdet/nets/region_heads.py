"""The heads of two-stage detectors: one that proposes regions, and those that judge their crops.

Wherever an array has an entry per class, the class is the fastest index of its last axis.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Annotated

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array, Float, Int

from jaxdet.nets.forms.storing import relu
from jaxdet.nets.layers import ACTIVATIONS, ActivationName, Conv, ConvBlock, Image, Style
from jaxdet.nets.quantization import quantized
from jaxdet.parts import Count, Decay, Natural, Parts

Vectors = Float[Array, "r d"]
_HE = nn.initializers.variance_scaling(2, "fan_in", "uniform")


class ProposalHead(nn.Module):
    """Ren et al. (2015), section 3.1: a code and a logit for each anchor, from a 3x3 window."""

    style: Style
    channels: int
    anchors_per_cell: int
    dilation: int = 1
    activation: ActivationName = "relu"
    two_logits: bool = False

    @nn.compact
    def __call__(
        self, x: Image, stacked: bool = False
    ) -> tuple[Float[Array, "b n 4"], Float[Array, "b n"]]:
        """`stacked`: `x` is no map, but separate windows one below the other."""
        conv = functools.partial(Conv, self.style, kernel_init=nn.initializers.normal(0.01))
        window = dict(stride=3, padding="valid") if stacked else dict(dilation=self.dilation)
        x = ACTIVATIONS[self.activation](conv(self.channels, 3, name="conv", **window)(x))
        codes = conv(4 * self.anchors_per_cell, 1, name="box")(x).reshape(len(x), -1, 4)
        logits = conv((1 + self.two_logits) * self.anchors_per_cell, 1, name="object")(x)
        logits = logits.astype(jnp.float32).reshape(len(x), -1)
        if self.two_logits:  # A softmax of two is a sigmoid of their difference.
            logits = logits[:, 1::2] - logits[:, ::2]
        return codes.astype(jnp.float32), logits


class BoxHead(nn.Module):
    """Class logits, background first, and a box code for each class or one for all."""

    style: Style
    classes: int
    shared_boxes: bool
    _: dataclasses.KW_ONLY
    dropout: Decay = 0.0  # Of what the last layers read.

    def embed(self, crops: Image, last_stage: Callable[[Image], Image]) -> Vectors:
        raise NotImplementedError

    @nn.compact
    def __call__(
        self, crops: Image, last_stage: Callable[[Image], Image], train: bool
    ) -> tuple[Float[Array, "r k 4"], Float[Array, "r classes+1"]]:
        x, count = self.embed(crops, last_stage), 1 if self.shared_boxes else self.classes
        x = nn.Dropout(self.dropout)(quantized(self, "input", x), not train)
        normal = nn.initializers.normal
        codes = nn.Dense(4 * count, kernel_init=normal(0.001), name="box")(x)
        logits = nn.Dense(1 + self.classes, kernel_init=normal(0.01), name="class")(x)
        return codes.reshape(-1, 4, count).swapaxes(1, 2), logits


class MLPHead(BoxHead):
    """Dense layers on the flattened crop (Lin et al., 2017)."""

    _: dataclasses.KW_ONLY
    width: Count = 1024
    depth: Count = 2

    @nn.nowrap
    def embed(self, crops: Image, last_stage: Callable[[Image], Image]) -> Vectors:
        x, dtype = crops.reshape(len(crops), -1), self.style.dtype
        for i in range(self.depth):
            x = quantized(self, f"input{i}", x)
            x = relu(nn.Dense(self.width, dtype=dtype, kernel_init=_HE, name=f"dense{i}")(x))
        return x


class LastStageHead(BoxHead):
    """The backbone's own last stage on each crop, then the mean (Girshick, 2015)."""

    @nn.nowrap
    def embed(self, crops: Image, last_stage: Callable[[Image], Image]) -> Vectors:
        return last_stage(crops).mean((1, 2), jnp.float32)


class MaskHead(nn.Module):
    """He et al. (2017), figure 4: convolutions, then a transposed one that doubles the size."""

    style: Style
    classes: int
    _: dataclasses.KW_ONLY
    channels: Count = 256
    depth: Natural = 4
    class_agnostic: bool = False  # True: one mask serves all classes.

    @nn.compact
    def __call__(self, crops: Image, labels: Int[Array, "r"]) -> Float[Array, "r m m"]:
        """The logits of each crop's own class; the other classes' are never computed."""
        x, width = crops, self.channels
        for i in range(self.depth):
            x = ConvBlock(self.style, width, norm=False, name=f"block{i}")(x, False)
        # At stride 2, a transposed 2x2 convolution makes four pixels out of each one.
        x = relu(Conv(self.style, 4 * width, 1, name="upsample")(x))
        x, count = quantized(self, "input", x), 1 if self.class_agnostic else self.classes
        kernel = self.param("kernel", nn.initializers.normal(0.01), (width, count))
        bias = self.param("bias", nn.initializers.zeros, (count,))
        labels, (r, h, w, _) = labels.clip(0, count - 1), x.shape
        logits = jnp.einsum("rpc,rc->rp", x.reshape(r, -1, width), kernel.T[labels])
        logits = logits.reshape(r, h, w, 2, 2).swapaxes(2, 3).reshape(r, 2 * h, 2 * w)
        return logits + bias[labels, None, None]


def _shifted_resize(old: int, new: int) -> Float[np.ndarray, "3 new old"]:
    """Bilinear resizing with the corners aligned, as each tap of a padded 3x3 window sees it."""
    weights = (1 - abs(np.linspace(0, old - 1, new)[:, None] - np.arange(old))).clip(0)
    padded = np.pad(weights.astype(np.float32), [(1, 1), (0, 0)])
    return np.stack([padded[tap : tap + new] for tap in range(3)])


def _resized_conv(taps: Float[Array, "r h w 3 3 o"], size: int) -> Float[Array, "r size size o"]:
    """Resizing, and then a 3x3 convolution, given each tap's product with the small map.

    Both are linear, so the products can come first, where there are far fewer pixels.
    """
    rows, columns = (_shifted_resize(side, size) for side in taps.shape[1:3])
    return jnp.einsum("aih,rhjao->rijo", rows, jnp.einsum("bjw,rhwabo->rhjao", columns, taps))


class ResizedMaskHead(nn.Module):
    """The TF API's: the crop is resized to the mask's size, and 3x3 convolutions follow."""

    style: Style
    classes: int
    _: dataclasses.KW_ONLY
    size: Annotated[int, pydantic.Field(ge=2)] = 15
    channels: Count = 256
    depth: Natural = 1  # Convolutions before the last.
    activation: ActivationName = "relu"
    class_agnostic: bool = False

    @nn.compact
    def __call__(self, crops: Image, labels: Int[Array, "r"]) -> Float[Array, "r m m"]:
        x, activation = quantized(self, "input", crops), ACTIVATIONS[self.activation]
        zeros = nn.initializers.zeros
        if self.depth:
            kernel = self.param("first_kernel", _HE, (3, 3, x.shape[-1], self.channels))
            x = _resized_conv(jnp.einsum("rhwc,abco->rhwabo", x, kernel), self.size)
            x = activation(x + self.param("first_bias", zeros, (self.channels,)))
        for i in range(1, self.depth):
            x = activation(Conv(self.style, self.channels, name=f"conv{i}")(x))
        x, count = quantized(self, "last", x), 1 if self.class_agnostic else self.classes
        kernel = self.param("kernel", nn.initializers.normal(0.01), (3, 3, x.shape[-1], count))
        labels = labels.clip(0, count - 1)
        taps = jnp.einsum("rhwc,abcr->rhwab", x, kernel[..., labels])
        logits = _resized_conv(taps[..., None], self.size)[..., 0]
        return logits + self.param("bias", zeros, (count,))[labels, None, None]


BOX_HEADS = Parts(mlp=MLPHead, last_stage=LastStageHead)
MASK_HEADS = Parts(conv=MaskHead, resized=ResizedMaskHead)
