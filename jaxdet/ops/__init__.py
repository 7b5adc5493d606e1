"""Pure, fixed-shape operations on one image. Callers `vmap` them."""

from jaxdet.ops.anchors import grid_anchors, multiscale_anchors, rounded_anchors, ssd_anchors
from jaxdet.ops.boxes import area, clip, iou, pairwise_coverage, pairwise_iou
from jaxdet.ops.coders import decode_boxes, encode_boxes
from jaxdet.ops.losses import (
    focal_loss,
    iou_loss,
    l2_loss,
    quality_focal_loss,
    sigmoid_loss,
    smooth_l1_loss,
    softmax_loss,
)
from jaxdet.ops.masks import crop_masks
from jaxdet.ops.matching import IGNORED, NEGATIVE, argmax_match, bipartite_match, top_k_match
from jaxdet.ops.pooling import crop_and_resize, pyramid_levels, roi_align
from jaxdet.ops.proposals import propose
from jaxdet.ops.ranking import keep_top_k
from jaxdet.ops.sampling import balanced_sample, mine_hard_examples
from jaxdet.ops.suppression import multiclass_nms, nms
from jaxdet.ops.targets import Targets, assign_targets
from jaxdet.ops.voting import vote_boxes

__all__ = [
    "IGNORED",
    "NEGATIVE",
    "Targets",
    "area",
    "argmax_match",
    "assign_targets",
    "balanced_sample",
    "bipartite_match",
    "clip",
    "crop_and_resize",
    "crop_masks",
    "decode_boxes",
    "encode_boxes",
    "focal_loss",
    "grid_anchors",
    "iou",
    "iou_loss",
    "keep_top_k",
    "l2_loss",
    "mine_hard_examples",
    "multiclass_nms",
    "multiscale_anchors",
    "nms",
    "pairwise_coverage",
    "pairwise_iou",
    "propose",
    "pyramid_levels",
    "quality_focal_loss",
    "roi_align",
    "rounded_anchors",
    "sigmoid_loss",
    "smooth_l1_loss",
    "softmax_loss",
    "ssd_anchors",
    "top_k_match",
    "vote_boxes",
]
