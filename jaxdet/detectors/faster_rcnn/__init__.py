"""Faster R-CNN (Ren et al., 2015), on one feature map or on a pyramid (Lin et al., 2017).

The first stage proposes regions from anchors. The second crops the features of each region, names
its class and refines its box.
"""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from jaxdet import ops
from jaxdet.conventions import detection_limit
from jaxdet.detectors.faster_rcnn.samples import Answers, Sample, draw, stage_loss
from jaxdet.detectors.faster_rcnn.settings import ModelSettings
from jaxdet.devices import per_image
from jaxdet.errors import UserError
from jaxdet.nets.backbones import Backbone, FeatureMap
from jaxdet.nets.features import anchor_grids, feature_maps
from jaxdet.nets.layers import Image, Style
from jaxdet.nets.region_heads import BOX_HEADS, ProposalHead
from jaxdet.ops.anchors import ANCHORS
from jaxdet.ops.pooling import POOLERS, neighbourhoods
from jaxdet.structs import Detector, Instances, Scalars, Variables

__all__ = ["ModelSettings", "anchor_grids", "build"]


class Outputs(NamedTuple):
    regions: Instances  # The proposals or, in training, the sample of them.
    rpn: Answers | None  # This and `roi` are there when the truth is.
    codes: Float[Array, "b r k 4"] | None = None  # For each class, or one for all.
    logits: Float[Array, "b r c"] | None = None  # A column for the background comes first.
    roi: Answers | None = None


class Given(NamedTuple):
    """What comes with a batch of images."""

    sizes: Array
    truth: Instances | None
    keys: Array  # `[b, 2]`: one for each image and stage.


def _window(size: Array) -> Float[Array, "4"]:
    return jnp.array([0, 0, size[1], size[0]], jnp.float32)


def _with_objects(proposals: Instances, truth: Instances) -> tuple[Array, Array]:
    """The objects' own boxes join the proposals, so that there are positives from the start."""
    real = truth.valid if truth.ignore is None else truth.valid & ~truth.ignore
    order = jnp.argsort(~real)  # Padding goes last, where it shifts no random draw.
    boxes = jnp.concatenate([proposals.boxes, truth.boxes[order]])
    return boxes, jnp.concatenate([proposals.valid, real[order]])


class Network(nn.Module):
    model: ConfigDict
    classes: int
    limit: int  # Of detections in an image.

    @nn.compact
    def __call__(self, images: Image, given: Given, train: bool) -> Any:
        return self.two_stages(images, given, train)[0]

    @nn.nowrap
    def two_stages(
        self, images: Image, given: Given, train: bool
    ) -> tuple[Outputs, list[FeatureMap]]:
        maps, backbone = feature_maps(self.model, images, train)
        outputs = self.first_stage(maps, images.shape[1:3], given, train)
        if self.model.proposals_only:
            return outputs, maps
        return self.second_stage(outputs, maps, backbone, given, train), maps

    @nn.nowrap
    def first_stage(
        self, maps: list[FeatureMap], canvas: tuple[int, ...], given: Given, train: bool
    ) -> Outputs:
        model, rpn, values = self.model, self.model.rpn, [m.values for m in maps]
        grids, strides = [x.shape[1:3] for x in values], [m.stride for m in maps]
        levels = ANCHORS.bind(model.anchors)(grids, strides, canvas)
        if len({x.shape[-1] for x in values}) > 1 or len({x.shape[2] for x in levels}) > 1:
            raise UserError(
                "Faster R-CNN needs maps of one width, with as many anchors in every cell. Name "
                "one map in model.features, or use a pyramid as model.neck."
            )
        anchors: Any = np.concatenate([level.reshape(-1, 4) for level in levels])
        per_cell = levels[0].shape[2]
        head = ProposalHead(Style(**model.style), rpn.channels, per_cell, name="rpn")
        codes, logits = jax.tree.map(lambda *x: jnp.concatenate(x, 1), *map(head, values))
        least = 2 * self.limit if self.limit > 100 else 0  # Crowded images need more.

        @per_image
        def propose(codes: Array, logits: Array, size: Array) -> Instances:
            return ops.propose(
                codes,
                logits,
                anchors,
                _window(size),
                [level.size // 4 for level in levels],
                top_k=max(rpn.train_top_k if train else rpn.test_top_k, 2 * least),
                count=max(rpn.train_proposals if train else rpn.test_proposals, least),
                iou_threshold=rpn.iou_threshold,
                scales=rpn.box_scales,
            )

        proposals = propose(*lax.stop_gradient((codes, logits)), given.sizes)
        if given.truth is None:
            return Outputs(proposals, None)

        @per_image
        def sampled_windows(values: list[Array], given: Any) -> tuple[Sample, Array]:
            inside = (ops.clip(anchors, _window(given.sizes)) == anchors).all(1)
            usable = inside | (not rpn.inside_only)
            sample = draw(
                given.keys[0], anchors, usable, given.truth, matcher=model.matcher, stage=rpn
            )
            return sample, neighbourhoods(values, sample.rows // per_cell)

        # Only the sampled anchors have a gradient. So the head runs again on their windows alone,
        # which spares its backward pass over whole maps.
        sample, windows = sampled_windows(values, given)
        codes, logits = head(windows.reshape(len(windows), -1, *windows.shape[-2:]), stacked=True)
        own = per_cell * jnp.arange(sample.rows.shape[1]) + sample.rows % per_cell
        return Outputs(proposals, Answers(sample, _rows(codes, own), _rows(logits, own)))

    @nn.nowrap
    def second_stage(
        self,
        outputs: Outputs,
        maps: list[FeatureMap],
        backbone: Backbone,
        given: Given,
        train: bool,
    ) -> Outputs:
        model, regions, sample = self.model, outputs.regions, None
        if given.truth is not None:
            choose = per_image(functools.partial(draw, matcher=model.roi.matcher, stage=model.roi))
            candidates = regions.boxes, regions.valid
            if train:
                candidates = per_image(_with_objects)(regions, given.truth)
            sample = choose(given.keys[:, 1], *candidates, given.truth)
            if train:  # Outside training the regions, and so the detections, never see the truth.
                valid = sample.targets.class_weights > 0
                regions = Instances(sample.boxes, sample.targets.labels, valid)

        def last_stage(crops: Image) -> Image:
            if any(name in ("c5", "c4_expanded") for name in model.features):
                raise UserError("The head last_stage needs model.features to end at c4 or before.")
            return backbone.last_stage(crops, train)

        head = BOX_HEADS.bind(model.head)(
            Style(**model.style), self.classes, model.roi.shared_boxes, name="head"
        )
        flat = head(self.crops(model.pooler, maps, regions.boxes), last_stage)
        codes, logits = (x.reshape(*regions.valid.shape, *x.shape[1:]) for x in flat)
        outputs = Outputs(regions, outputs.rpn, codes, logits)
        if sample is None:
            return outputs
        if not train:
            codes, logits = _rows(codes, sample.rows), _rows(logits, sample.rows)
        own = sample.targets.labels.clip(0, codes.shape[2] - 1)[..., None, None]
        codes = jnp.take_along_axis(codes, own, 2)[:, :, 0]
        return outputs._replace(roi=Answers(sample, codes, logits))

    @nn.nowrap
    def crops(self, pooler: ConfigDict, maps: list[FeatureMap], boxes: Array) -> Image:
        """Those of all images, in one batch. A neck's extra levels only propose."""
        maps = maps[: len(self.model.features)]
        pool, strides = POOLERS.bind(pooler), [m.stride for m in maps]
        crops = per_image(lambda *own: pool(*own, strides))([m.values for m in maps], boxes)
        return crops.reshape(-1, *crops.shape[2:])

    @nn.nowrap
    def decode(self, outputs: Outputs, sizes: Array) -> Instances:
        if outputs.codes is None:
            return outputs.regions

        @per_image
        def detections(regions: Instances, codes: Array, logits: Array, size: Array) -> Instances:
            boxes = ops.decode_boxes(codes, regions.boxes[:, None], self.model.roi.box_scales)
            boxes = ops.clip(boxes, _window(size))
            solid = regions.valid[:, None] & (boxes[..., 2:] - boxes[..., :2] >= 0.01).all(-1)
            scores = jnp.where(solid, jax.nn.softmax(logits)[:, 1:], 0)
            boxes = boxes[:, 0] if boxes.shape[1] == 1 else boxes
            nms = {**self.model.nms, "max_detections": self.limit}
            return ops.multiclass_nms(boxes, scores, **nms)

        return detections(outputs.regions, outputs.codes, outputs.logits, sizes)

    @nn.nowrap
    def loss(self, outputs: Any) -> tuple[Scalars, Scalars]:
        rpn, roi = outputs.rpn, outputs.roi
        losses = optax.sigmoid_binary_cross_entropy(rpn.logits, rpn.sample.targets.match >= 0)
        terms, metrics = (
            {f"rpn_{name}": value for name, value in part.items()}
            for part in stage_loss(rpn, losses, self.model.rpn)
        )
        if roi is None:
            return terms, metrics
        wanted = 1 + roi.sample.targets.labels
        losses = optax.softmax_cross_entropy_with_integer_labels(roi.logits, wanted)
        more_terms, more_metrics = stage_loss(roi, losses, self.model.roi)
        return terms | more_terms, metrics | more_metrics


@jax.vmap
def _rows(values: Array, rows: Array) -> Array:
    return values[rows]


def build(config: ConfigDict, num_classes: int, kind: type[Network] = Network) -> Detector:
    limit = config.model.nms.max_detections or detection_limit(config.data.max_objects)
    network = kind(config.model, num_classes, limit)

    def init(key: Array, images: Array) -> Variables:
        sizes = jnp.tile(jnp.array(images.shape[1:3]), (len(images), 1))
        given = Given(sizes, None, jax.random.split(key, (len(images), 2)))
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
        given = Given(sizes, truth, jnp.broadcast_to(keys, (len(images), 2)))
        outputs, state = network.apply(
            variables, images, given, train, mutable=["batch_stats"], rngs={"dropout": dropout}
        )
        return outputs, dict(state)

    def loss(outputs: Any, truth: Instances, **_: Any) -> tuple[Scalars, Scalars]:
        return network.loss(outputs)  # `apply` has drawn the samples, with their targets.

    return Detector(init, apply, loss, network.decode)
