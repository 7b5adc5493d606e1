"""Mask R-CNN (He et al., 2017): Faster R-CNN with one more head, which outlines each object."""

import functools
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from jaxdet import ops
from jaxdet.detectors import faster_rcnn
from jaxdet.detectors.faster_rcnn import Given, anchor_grids, second_stage
from jaxdet.devices import per_image
from jaxdet.errors import UserError
from jaxdet.nets.forms.skipping import where_needed
from jaxdet.nets.layers import Image, Style
from jaxdet.nets.region_heads import MASK_HEADS, MaskHead, ResizedMaskHead
from jaxdet.ops.matching import MATCHERS
from jaxdet.ops.pooling import POOLERS
from jaxdet.parts import NonNegative
from jaxdet.structs import Detector, Instances, Scalars

__all__ = ["ModelSettings", "anchor_grids", "build"]


class ModelSettings(faster_rcnn.ModelSettings):
    name: str = "mask_rcnn"
    mask_pooler: Annotated[Any, POOLERS.check] = dict(name="roi_align", size=14)
    mask_from_last_stage: bool = False  # True: crops pass through the backbone's last stage first.
    mask_head: Annotated[Any, MASK_HEADS.check] = "conv"
    # True, as in the TF API: a mask's outer cells are centred on the edges of its box.
    mask_corners: bool = False
    mask_weight: NonNegative = 1.0


class Outputs(NamedTuple):
    stages: faster_rcnn.Outputs
    objects: Instances  # The detections or, in training, the sampled positives.
    logits: Float[Array, "b r m m"]
    wanted: Float[Array, "b r m m"] | None = None  # This and `weights` need the true masks.
    weights: Float[Array, "b r"] | None = None


def _mask_targets(
    model: ConfigDict,
    size: int,
    canvas: tuple[int, ...],
    objects: Instances,
    targets: ops.Targets,
    masks: Array,
) -> tuple[Float[Array, "r m m"], Float[Array, "r"]]:
    """For one image: the true mask within each object's box, and the weight of its loss."""
    masks, aligned = masks[targets.match.clip(0)], model.mask_pooler.get("aligned", True)
    # With `mask_corners`, the window reaches half a cell past each side of the box.
    margin = model.mask_corners * (objects.boxes - objects.boxes[:, [2, 3, 0, 1]]) / 2
    windows = objects.boxes + margin / max(size - 1, 1)
    wanted = ops.crop_masks(masks, targets.boxes, windows, canvas, size=size, aligned=aligned)
    # An object that has no mask teaches none; nor does a detection of the wrong class.
    counts = objects.valid & (objects.labels == targets.labels) & masks.any((1, 2))
    return wanted, counts * targets.box_weights


class Network(faster_rcnn.Network):
    @nn.compact
    def __call__(self, images: Image, given: Given, train: bool) -> Outputs:
        model, truth = self.model, given.truth
        stages, maps, last_stage = self.two_stages(images, given, train)
        if train and stages.roi:
            most = int(model.roi.samples * model.roi.positive_share)  # Positives come first.
            objects, targets = jax.tree.map(
                lambda x: x[:, :most], (stages.regions, stages.roi.sample.targets)
            )
        else:
            objects, targets = super().decode(stages, given.sizes), None
        crops = second_stage.crops(model, model.mask_pooler, maps, objects.boxes, given.frames)
        if model.mask_from_last_stage:
            crops = last_stage(crops)
        logits = self._mask_logits(crops.reshape(*objects.valid.shape, *crops.shape[1:]), objects)
        if truth is None or truth.masks is None:
            if train and truth is not None:
                raise UserError(
                    "Mask R-CNN learns from instance masks. The dataset has no masks, or "
                    "data.masks is off.\nFor boxes alone, use --config=faster_rcnn."
                )
            return Outputs(stages, objects, logits)
        if targets is None:
            assign = functools.partial(ops.assign_targets, matcher=MATCHERS.bind(model.roi.matcher))
            targets = per_image(assign)(objects.boxes, truth)
        cut = functools.partial(_mask_targets, model, logits.shape[-1], images.shape[1:3])
        return Outputs(stages, objects, logits, *per_image(cut)(objects, targets, truth.masks))

    @nn.nowrap
    def _mask_logits(self, crops: Array, objects: Instances) -> Float[Array, "b r m m"]:
        style = Style(**self.model.style)
        head = MASK_HEADS.bind(self.model.mask_head)(style, self.classes, name="mask")
        # A head of the user's own may draw random numbers, or mix its regions.
        is_pure = type(head) in (MaskHead, ResizedMaskHead) and head.variables.keys() == {"params"}
        pure = functools.partial(head.clone().apply, head.variables)

        def logits(head: Callable[..., Array], crops: Array, labels: Array) -> Array:
            flat = head(crops.reshape(-1, *crops.shape[2:]), labels.ravel())
            return flat.reshape(*labels.shape, *flat.shape[1:])

        if self.is_initializing() or not (style.tuned and is_pure):
            return logits(head, crops, objects.labels)
        # Most rows are negatives in training, and padding in inference.
        needed = objects.valid & (objects.labels >= 0)
        return where_needed(functools.partial(logits, pure), needed, crops, objects.labels)

    @nn.nowrap
    def decode(self, outputs: Any, sizes: Array) -> Instances:
        masks = 255 * jax.nn.sigmoid(outputs.logits)
        if self.model.mask_corners:  # To cells within the box; twice as many, so as not to blur.
            side = masks.shape[-1]
            centres = (np.arange(2 * side) + 0.5) / (2 * side) * (side - 1)
            weights = (1 - abs(centres[:, None] - np.arange(side))).clip(0)
            masks = jnp.einsum("ih,brhw,jw->brij", weights, masks, weights, precision="highest")
        return outputs.objects.replace(masks=masks)

    @nn.nowrap
    def loss(self, outputs: Outputs) -> tuple[Scalars, Scalars]:
        terms, metrics = super().loss(outputs.stages)
        if outputs.weights is not None:
            losses = optax.sigmoid_binary_cross_entropy(outputs.logits, outputs.wanted).mean((2, 3))
            mean = (losses * outputs.weights).sum() / jnp.maximum(outputs.weights.sum(), 1)
            terms["mask"] = self.model.mask_weight * mean
        return terms, metrics


def build(config: ConfigDict, num_classes: int) -> Detector:
    kind = faster_rcnn.Network if config.model.proposals_only else Network
    return faster_rcnn.build(config, num_classes, kind)
