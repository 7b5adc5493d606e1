"""Faster R-CNN (Ren et al., 2015), on one feature map or on a pyramid (Lin et al., 2017).

The first stage proposes regions from anchors. The second crops the features of each region, names
its class and refines its box.
"""

import functools
from collections.abc import Callable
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
from jaxdet.detectors.faster_rcnn.frames import crops_of, placed_anchors, window_of
from jaxdet.detectors.faster_rcnn.samples import Answers, Sample, draw, stage_loss
from jaxdet.detectors.faster_rcnn.settings import ModelSettings
from jaxdet.devices import per_image
from jaxdet.errors import UserError
from jaxdet.nets.backbones import FeatureMap
from jaxdet.nets.features import anchor_grids, feature_maps
from jaxdet.nets.layers import Image, Style
from jaxdet.nets.region_heads import BOX_HEADS, ProposalHead
from jaxdet.ops.anchors import ANCHORS
from jaxdet.ops.losses import CLASS_LOSSES
from jaxdet.ops.pooling import neighbourhoods
from jaxdet.ops.scoring import ScoreSettings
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
    frames: Array  # By `model.frame`: the sizes again, or that of the canvas.
    truth: Instances | None
    keys: Array  # `[b, 2]`: one for each image and stage.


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
    ) -> tuple[Outputs, list[FeatureMap], Callable[[Image], Image]]:
        """With the maps, and the backbone's last stage as a function of crops."""
        maps, backbone = feature_maps(self.model, images, train)

        def last_stage(crops: Image) -> Image:
            if any(name in ("c5", "c4_expanded") for name in self.model.features):
                raise UserError("The head last_stage needs model.features to end at c4 or before.")
            return backbone.last_stage(crops, train)

        outputs = self.first_stage(maps, images.shape[1:3], given, train)
        if not self.model.proposals_only:
            outputs = self.second_stage(outputs, maps, last_stage, given, train)
        return outputs, maps, last_stage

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
        kind = rpn.dilation, rpn.activation, rpn.two_logits
        head = ProposalHead(Style(**model.style), rpn.channels, per_cell, *kind, name="rpn")
        codes, logits = jax.tree.map(lambda *x: jnp.concatenate(x, 1), *map(head, values))
        least = 2 * self.limit if self.limit > 100 and rpn.grow else 0  # Crowded images need more.

        @per_image
        def propose(codes: Array, logits: Array, size: Array, frame: Array) -> Instances:
            placed, usable = placed_anchors(anchors, frame, rpn.edge_anchors, train)
            if rpn.score_threshold:
                usable &= jax.nn.sigmoid(logits) > rpn.score_threshold
            return ops.propose(
                codes,
                jnp.where(usable, logits, -jnp.inf),
                placed,
                window_of(size),
                [level.size // 4 for level in levels],
                top_k=max(rpn.train_top_k if train else rpn.test_top_k, 2 * least),
                count=max(rpn.train_proposals if train else rpn.test_proposals, least),
                iou_threshold=rpn.iou_threshold,
                scales=rpn.box_scales,
                clip_first=model.scores.clip == "before_nms",
            )

        proposals = propose(*lax.stop_gradient((codes, logits)), given.sizes, given.frames)
        if given.truth is None:
            return Outputs(proposals, None)

        @per_image
        def sampled_windows(values: list[Array], given: Any) -> tuple[Sample, Array]:
            placed, usable = placed_anchors(anchors, given.frames, rpn.edge_anchors, train)
            if rpn.inside_only:
                usable &= (ops.clip(anchors, window_of(given.sizes)) == anchors).all(1)
            sample = draw(
                given.keys[0], placed, usable, given.truth, matcher=model.matcher, stage=rpn
            )
            return sample, neighbourhoods(values, sample.rows // per_cell, rpn.dilation)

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
        last_stage: Callable[[Image], Image],
        given: Given,
        train: bool,
    ) -> Outputs:
        model, regions, sample = self.model, outputs.regions, None
        if given.truth is not None:
            choose = per_image(functools.partial(draw, matcher=model.roi.matcher, stage=model.roi))
            candidates = regions.boxes, regions.valid
            if train and model.roi.add_truth:
                candidates = per_image(_with_objects)(regions, given.truth)
            sample = choose(given.keys[:, 1], *candidates, given.truth)
            if train:  # Outside training the regions, and so the detections, never see the truth.
                valid = sample.targets.class_weights > 0
                regions = Instances(sample.boxes, sample.targets.labels, valid)

        head = BOX_HEADS.bind(model.head)(
            Style(**model.style), self.classes, model.roi.shared_boxes, name="head"
        )
        flat = head(self.crops(model.pooler, maps, regions.boxes, given), last_stage, train)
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
    def crops(
        self, pooler: ConfigDict, maps: list[FeatureMap], boxes: Array, given: Given
    ) -> Image:
        """Those of all images, in one batch. A neck's extra levels only propose."""
        maps = maps[: len(self.model.features)]
        if self.model.roi.stretch and len(maps) > 1:
            raise UserError("model.roi.stretch is for one map in model.features, not a pyramid.")
        strides = [m.stride for m in maps]
        cut = functools.partial(crops_of, strides=strides, pooler=pooler, model=self.model)
        crops = per_image(cut)([m.values for m in maps], boxes, given.frames)
        return crops.reshape(-1, *crops.shape[2:])

    @nn.nowrap
    def decode(self, outputs: Outputs, sizes: Array) -> Instances:
        if outputs.codes is None:
            return outputs.regions

        @per_image
        def detections(regions: Instances, codes: Array, logits: Array, size: Array) -> Instances:
            roi, scoring = self.model.roi, ScoreSettings(**self.model.scores)
            boxes = ops.decode_boxes(codes, regions.boxes[:, None], roi.box_scales)
            window: Any = window_of(size)
            solid = regions.valid[:, None]
            if scoring.clip == "before_nms":
                boxes, window = ops.clip(boxes, window), None
                solid &= (boxes[..., 2:] - boxes[..., :2] >= 0.01).all(-1)
            scores = jnp.where(solid, scoring.of(logits, roi.class_loss.name, self.classes), 0)
            boxes = boxes[:, 0] if boxes.shape[1] == 1 else boxes
            nms = {**self.model.nms, "max_detections": self.limit}
            return ops.multiclass_nms(boxes, scores, window, **nms)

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
        wanted = jax.nn.one_hot(1 + roi.sample.targets.labels, 1 + self.classes)
        losses = CLASS_LOSSES.bind(self.model.roi.class_loss)(roi.logits, wanted)
        more_terms, more_metrics = stage_loss(roi, losses, self.model.roi)
        return terms | more_terms, metrics | more_metrics


@jax.vmap
def _rows(values: Array, rows: Array) -> Array:
    return values[rows]


def _canvases(images: Image) -> Array:
    return jnp.tile(jnp.array(images.shape[1:3]), (len(images), 1))


def build(config: ConfigDict, num_classes: int, kind: type[Network] = Network) -> Detector:
    limit = config.model.nms.max_detections or detection_limit(config.data.max_objects)
    network = kind(config.model, num_classes, limit)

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
        outputs, state = network.apply(
            variables, images, given, train, mutable=["batch_stats"], rngs={"dropout": dropout}
        )
        return outputs, dict(state)

    def loss(outputs: Any, truth: Instances, **_: Any) -> tuple[Scalars, Scalars]:
        return network.loss(outputs)  # `apply` has drawn the samples, with their targets.

    return Detector(init, apply, loss, network.decode)
