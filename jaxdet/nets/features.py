"""From images to feature maps, by a config's `model.backbone`, `features` and `neck`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from jaxdet.nets.backbones import BACKBONES, Backbone, FeatureMap
from jaxdet.nets.layers import Image, style_of
from jaxdet.nets.necks import NECKS


def feature_maps(
    model: ConfigDict, images: Image, train: bool
) -> tuple[list[FeatureMap], Backbone]:
    """Called inside a module, which then owns the backbone and the neck."""
    backbone = BACKBONES.bind(model.backbone)(style_of(model, "backbone"), name="backbone")
    maps = backbone(images, model.features, train)
    return NECKS.bind(model.neck)(style_of(model, "neck"), name="neck")(maps, train), backbone


def anchor_grids(config: ConfigDict) -> tuple[list[tuple[int, int]], list[int]]:
    """The rows and columns, and the stride, of each map that `model.anchors` covers."""
    found: list[FeatureMap] = []

    class Probe(nn.Module):
        @nn.compact
        def __call__(self) -> None:
            found.extend(feature_maps(config.model, jnp.zeros((1, *config.data.size, 3)), False)[0])

    jax.eval_shape(Probe().init, jax.random.key(0))
    return [(m.values.shape[1], m.values.shape[2]) for m in found], [m.stride for m in found]
