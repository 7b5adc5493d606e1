"""Pure, fixed-shape operations on one image. Callers `vmap` them."""

from jaxdet.ops.anchors import grid_anchors, multiscale_anchors, ssd_anchors
from jaxdet.ops.boxes import area, clip, iou, pairwise_coverage, pairwise_iou
from jaxdet.ops.coders import decode_boxes, encode_boxes
from jaxdet.ops.losses import (
    focal_loss,
    iou_loss,
    quality_focal_loss,
    sigmoid_loss,
    smooth_l1_loss,
    softmax_loss,
)
from jaxdet.ops.matching import IGNORED, NEGATIVE, argmax_match, bipartite_match, top_k_match
from jaxdet.ops.sampling import mine_hard_examples
from jaxdet.ops.suppression import multiclass_nms, nms, vote_boxes
from jaxdet.ops.targets import Targets, assign_targets

__all__ = [
    "IGNORED",
    "NEGATIVE",
    "Targets",
    "area",
    "argmax_match",
    "assign_targets",
    "bipartite_match",
    "clip",
    "decode_boxes",
    "encode_boxes",
    "focal_loss",
    "grid_anchors",
    "iou",
    "iou_loss",
    "mine_hard_examples",
    "multiclass_nms",
    "multiscale_anchors",
    "nms",
    "pairwise_coverage",
    "pairwise_iou",
    "quality_focal_loss",
    "sigmoid_loss",
    "smooth_l1_loss",
    "softmax_loss",
    "ssd_anchors",
    "top_k_match",
    "vote_boxes",
]
