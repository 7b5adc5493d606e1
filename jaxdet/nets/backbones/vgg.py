"""VGG-16 (Simonyan and Zisserman, 2015), in the forms that SSD and Faster R-CNN give it."""

import dataclasses
import functools

import flax.linen as nn
import jax.numpy as jnp
from jax import lax

from jaxdet.errors import UserError
from jaxdet.nets.backbones.base import Backbone, FeatureMap
from jaxdet.nets.layers import ConvBlock, Image, Window, max_pool

_GROUPS = {1: (64, 2), 2: (128, 2), 3: (256, 3), 4: (512, 3), 5: (512, 3)}  # Channels and depth.


class VGG16(Backbone):
    """`c3` is conv4_3, `c4` is conv5_3, and `c5` is fc7, thinned to a convolution of 1,024.

    Also offers `c3_normalized`: conv4_3 at unit length, times a learnt scale that starts at 20.
    """

    _: dataclasses.KW_ONLY
    dilated: bool = False  # True keeps `c5` at stride 16, as SSD does.
    thinned: bool = True  # False: the whole classifier with its dropout, as a head on 14x14 crops.

    @nn.compact
    def stage(self, level: int, x: Image, train: bool) -> dict[str, FeatureMap]:
        block = functools.partial(ConvBlock, self.style, norm=False)
        halve = Window(2, 2, padding="same")  # Rounds up, so 300 pixels give a map of 38.
        if level == 5 and not self.thinned:
            if x.shape[1:3] != (14, 14):
                raise UserError("VGG's whole classifier is a head for model.pooler.size=14.")
            dropout = nn.Dropout(0.5, deterministic=not train)
            x = max_pool(x, halve, self.style)
            x = dropout(block(4096, 7, 7, padding="valid", name="fc6")(x, train))
            return {"c5": FeatureMap(dropout(block(4096, 1, name="fc7")(x, train)), 224)}
        if level == 5:
            x = max_pool(x, Window(3) if self.dilated else halve, self.style)
            x = block(1024, dilation=6 if self.dilated else 3, name="fc6")(x, train)
            x = block(1024, 1, name="fc7")(x, train)
            return {"c5": FeatureMap(x, 16 if self.dilated else 32)}
        for group in (1, 2) if level == 1 else (level + 1,):
            channels, depth = _GROUPS[group]
            x = max_pool(x, halve, self.style) if group > 1 else x
            for i in range(1, depth + 1):
                x = block(channels, name=f"conv{group}_{i}")(x, train)
        maps = {}
        if level == 3:
            scale = self.param("scale", nn.initializers.constant(20.0), (x.shape[-1],))
            squares = jnp.square(x.astype(jnp.float32)).sum(-1, keepdims=True)
            maps["c3_normalized"] = FeatureMap(x * lax.rsqrt(squares + 1e-24) * scale, 8)
        return maps | {f"c{level}": FeatureMap(x, 2**level)}

    @nn.nowrap
    def timm_name(self, layer: str) -> str:
        name = layer.removesuffix("/conv")
        if name.startswith("fc"):
            return f"pre_logits.fc{int(name[2]) - 5}"
        group, i = int(name[4]), int(name[6])
        # timm numbers every convolution, activation and pool in one sequence.
        before = sum(2 * _GROUPS[earlier][1] + 1 for earlier in range(1, group))
        return f"features.{before + 2 * (i - 1)}"
