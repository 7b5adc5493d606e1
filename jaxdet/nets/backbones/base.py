"""What all backbones share: five stages, and the normalisation of their input."""

import dataclasses
from collections import OrderedDict
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from flax import struct

from jaxdet.errors import UserError, suggest
from jaxdet.nets.layers import Image, Style
from jaxdet.parts import Positive


class FeatureMap(struct.PyTreeNode):
    values: Image
    stride: int = struct.field(pytree_node=False)


def luminance(images: Image) -> Image:
    return (images * jnp.array([0.2989, 0.587, 0.114])).sum(-1, keepdims=True)


class Backbone(nn.Module):
    """Stage `k` makes the map `ck`, of stride `2**k` unless it says otherwise."""

    style: Style
    _: dataclasses.KW_ONLY
    # Of the RGB input, once it is scaled to [0, 1]. These are ImageNet's.
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[Positive, Positive, Positive] = (0.229, 0.224, 0.225)
    greyscale: bool = False  # True: the normalised input is reduced to one channel.

    def stage(self, level: int, x: Image, train: bool) -> dict[str, FeatureMap]:
        """One stage's maps, with its output last."""
        raise NotImplementedError

    def timm_name(self, layer: str) -> str:
        """timm's name for a layer such as `stem/conv`, for loading ImageNet weights."""
        raise UserError(f"The backbone {type(self).__name__} has no ImageNet weights.")

    def _run(self, level: int, x: Image, train: bool) -> dict[str, FeatureMap]:
        if not self.style.remat or self.is_initializing():
            return self.stage(level, x, train)
        # Ordered, since a plain dictionary comes back from a transformation with its keys sorted.
        return nn.remat(lambda module, x: OrderedDict(module.stage(level, x, train)))(self, x)

    def last_stage(self, crops: Image, train: bool) -> Image:
        """Stage 5 alone, as a two-stage detector's head."""
        return self._run(5, crops, train)["c5"].values

    def __call__(self, images: Image, names: Sequence[str], train: bool) -> list[FeatureMap]:
        """The named maps of images in 0 to 255. Stages past the last of them are not built."""
        x = (images / 255 - jnp.array(self.mean)) / jnp.array(self.std)
        x = luminance(x) if self.greyscale else x
        maps: dict[str, FeatureMap] = {}
        for level in range(1, 6):
            maps |= self._run(level, x, train)
            if maps.keys() >= set(names):
                strides = [maps[name].stride for name in names]
                if strides != sorted(strides):
                    raise UserError(f"Name the feature maps {', '.join(names)} finest first.")
                return [maps[name] for name in names]
            x = list(maps.values())[-1].values if maps else x
        unknown = next(name for name in names if name not in maps)
        raise UserError(f"The backbone has no feature map '{unknown}'. {suggest('', maps)}")
