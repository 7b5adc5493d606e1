"""Faster R-CNN (Ren et al., 2015), on one feature map or on a pyramid (Lin et al., 2017).

The first stage proposes regions from anchors. The second crops the features of each region, names
its class and refines its box.
"""

from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array
from ml_collections import ConfigDict

from jaxdet.detectors.faster_rcnn import first_stage, second_stage
from jaxdet.detectors.faster_rcnn.settings import ModelSettings
from jaxdet.detectors.faster_rcnn.structs import Given, Outputs
from jaxdet.errors import UserError
from jaxdet.nets.assembly import nms_settings, run
from jaxdet.nets.backbones import FeatureMap
from jaxdet.nets.features import anchor_grids, feature_maps
from jaxdet.nets.layers import Image
from jaxdet.structs import Detector, Instances, Scalars, Variables

__all__ = ["ModelSettings", "anchor_grids", "build"]


class Network(nn.Module):
    model: ConfigDict
    classes: int
    nms: Mapping[str, Any]

    @nn.compact
    def __call__(self, images: Image, given: Given, train: bool) -> Any:
        return self.two_stages(images, given, train)[0]

    @nn.nowrap
    def two_stages(
        self, images: Image, given: Given, train: bool
    ) -> tuple[Outputs, list[FeatureMap], Callable[[Image], Image]]:
        """With the maps, and the backbone's last stage as a function of crops."""
        model, limit = self.model, self.nms["max_detections"]
        maps, backbone = feature_maps(model, images, train)

        def last_stage(crops: Image) -> Image:
            if any(name in ("c5", "c4_expanded") for name in model.features):
                raise UserError("The head last_stage needs model.features to end at c4 or before.")
            return backbone.last_stage(crops, train)

        outputs = first_stage.run(model, maps, images.shape[1:3], given, limit, train)
        if not model.proposals_only:
            outputs = second_stage.run(model, outputs, maps, last_stage, given, self.classes, train)
        return outputs, maps, last_stage

    @nn.nowrap
    def decode(self, outputs: Outputs, sizes: Array) -> Instances:
        if self.model.proposals_only:
            return outputs.regions
        return second_stage.decode(self.model, outputs, sizes, self.classes, self.nms)

    @nn.nowrap
    def loss(self, outputs: Any) -> tuple[Scalars, Scalars]:
        terms, metrics = first_stage.loss(self.model, outputs.rpn)
        if self.model.proposals_only:
            return terms, metrics
        more_terms, more_metrics = second_stage.loss(self.model, outputs.roi, self.classes)
        return terms | more_terms, metrics | more_metrics


def _canvases(images: Image) -> Array:
    return jnp.tile(jnp.array(images.shape[1:3]), (len(images), 1))


def build(config: ConfigDict, num_classes: int, kind: type[Network] = Network) -> Detector:
    network = kind(config.model, num_classes, nms_settings(config))

    def init(key: Array, images: Array) -> Variables:
        sizes = _canvases(images)
        given = Given(sizes, sizes, None, jax.random.split(key, (len(images), 2)))
        return dict(network.init(key, images, given, False))

    def apply(
        variables: Variables,
        images: Array,
        sizes: Array,
        *,
        train: bool,
        key: Array,
        truth: Instances | None = None,
        **_: Any,
    ) -> tuple[Any, Variables]:
        dropout, key = jax.random.split(key)
        # Outside training all images draw alike, so that no loss depends on a place in the batch.
        keys = jax.random.split(key, (len(images) if train else 1, 2))
        frames = sizes if config.model.frame == "image" else _canvases(images)
        given = Given(sizes, frames, truth, jnp.broadcast_to(keys, (len(images), 2)))
        return run(network, variables, images, given, train, key=dropout)

    def loss(outputs: Any, truth: Instances, **_: Any) -> tuple[Scalars, Scalars]:
        return network.loss(outputs)  # `apply` has drawn the samples, with their targets.

    return Detector(init, apply, loss, network.decode)
