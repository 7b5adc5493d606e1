"""The message `faster_rcnn`, as the fields of jaxdet's Faster R-CNN or Mask R-CNN."""

import math
import re

from ml_collections import ConfigDict

from jaxdet.interop.tfod import layers
from jaxdet.interop.tfod.layers import Section
from jaxdet.interop.tfod.pipeline import Fields

_TYPE = re.compile(r"faster_rcnn_(?:(resnet(?:50|101|152))(_keras)?|inception_v2)")
_ALL_ANCHORS = 10**7  # Every anchor enters NMS.
_STAGE = dict(
    box_scales=(10.0, 10.0, 5.0, 5.0), box_loss=dict(name="smooth_l1", beta=1.0), normalize="image"
)


def _read_extractor(config: ConfigDict, extractor: Fields) -> None:
    if not (found := _TYPE.fullmatch(extractor.type)):
        raise extractor.refuse(
            "type",
            "Faster R-CNN takes faster_rcnn_resnet50 (or 101, 152), those with _keras, and "
            "faster_rcnn_inception_v2.",
        )
    model, keras, stride = config.model, bool(found[2]), extractor.first_stage_features_stride
    config.init.system = "tf2" if keras else "tf1"
    if stride not in ((16,) if keras else (8, 16)):
        raise extractor.refuse("first_stage_features_stride", "Give 16 or, without Keras, 8.")
    if found[1]:
        # On the crops, Keras's last stage keeps its stride, and slim's drops it.
        strides, dilations = (2, stride // 8, 2 if keras else 1), (1, 16 // stride, 1)
        model.backbone = dict(name=found[1], layout="tensorflow", **layers.MEANLESS)
        model.backbone.update(strides=strides, dilations=dilations)
        norm, drawn = layers.RESNET_NORM, layers.resnet_initializer(keras)
    else:
        extractor.ignore("TensorFlow's Inception V2 does not use it", "first_stage_features_stride")
        model.backbone = dict(name="inception_v2", **layers.CENTRED)
        norm, drawn = layers.MOBILE_NORM, layers.GLOROT
    layers.add_rule(config, "backbone/*kernel", drawn)
    is_stored = not extractor.batch_norm_trainable
    model.style = dict(padding="same", norm_stores_unbiased=True, norm_stored=is_stored, **norm)
    model.features, model.neck = ("c4",), "none"


def _read_first_stage(config: ConfigDict, rcnn: Fields) -> None:
    model, hyperparams = config.model, rcnn.first_stage_box_predictor_conv_hyperparams
    _, grid = rcnn.first_stage_anchor_generator.choice("grid_anchor_generator")
    model.anchors = dict(
        name="grid",
        base_size=(grid.height, grid.width),
        scales=grid.scales,
        aspect_ratios=grid.aspect_ratios,
        stride=(grid.height_stride, grid.width_stride),
        offset=(grid.height_offset, grid.width_offset),
    )
    model.matcher = dict(name="argmax", positive=0.7, negative=0.3, force=True)
    model.rpn = _STAGE | dict(
        channels=rcnn.first_stage_box_predictor_depth,
        dilation=rcnn.first_stage_atrous_rate,
        activation="relu6",
        two_logits=True,
        samples=rcnn.first_stage_minibatch_size,
        positive_share=rcnn.first_stage_positive_balance_fraction,
        box_weight=rcnn.first_stage_localization_loss_weight,
        class_weight=rcnn.first_stage_objectness_loss_weight,
        edge_anchors="clip" if rcnn.clip_anchors_to_image else "drop",
        score_threshold=rcnn.first_stage_nms_score_threshold,
        iou_threshold=rcnn.first_stage_nms_iou_threshold,
        train_top_k=_ALL_ANCHORS,
        test_top_k=_ALL_ANCHORS,
        train_proposals=rcnn.first_stage_max_proposals,
        test_proposals=rcnn.first_stage_max_proposals,
        grow=False,
    )
    hyperparams.ignore("the first stage always uses ReLU6", "activation")
    layers.adopt(config, hyperparams, "rpn/*kernel")


def _read_second_stage(config: ConfigDict, rcnn: Fields, head: Fields) -> None:
    model, mining = config.model, layers.mining(rcnn, by_ratio=False)
    samples, share = rcnn.second_stage_batch_size, rcnn.second_stage_balance_fraction
    if mining:
        samples, share = rcnn.first_stage_max_proposals, 1.0
        sampling = "second_stage_batch_size", "second_stage_balance_fraction"
        rcnn.ignore("the miner chooses among all proposals", *sampling)
    pooling = rcnn.maxpool_kernel_size or 1
    if rcnn.initial_crop_size < pooling:
        raise rcnn.refuse("initial_crop_size", f"Give {pooling} or more.")
    # Boxes lie within the map, so blending differs from TensorFlow's zeros only by rounding.
    model.pooler = dict(name="crop_and_resize", size=rcnn.initial_crop_size, outside="blend")
    model.roi = _STAGE | dict(
        samples=samples,
        positive_share=share,
        mining=mining,
        box_weight=rcnn.second_stage_localization_loss_weight,
        class_weight=rcnn.second_stage_classification_loss_weight,
        class_loss=layers.class_loss(rcnn.second_stage_classification_loss, "weighted_softmax"),
        shared_boxes=head.share_box_across_classes,
        add_truth=False,
        stretch=True,
        max_pool=(pooling, (rcnn.maxpool_stride or pooling) if rcnn.maxpool_kernel_size else 1),
    )
    model.head = dict(name="last_stage", dropout=layers.dropout(head))
    head.fc_hyperparams.ignore("the last layers have no activation", "activation")
    layers.adopt(config, head.fc_hyperparams, "head/*kernel")
    layers.read_post_processing(model, rcnn.second_stage_post_processing)


def _mask_head(config: ConfigDict, head: Fields, classes: int) -> Section:
    if head.mask_height != head.mask_width:
        raise head.refuse("mask_width", "Masks are square: give mask_height's number.")
    # By default, the power of 2 nearest to a weighted mean of the input's width and the classes.
    width = 1024 if config.model.backbone.name == "inception_v2" else 2048
    usual = 2 ** round((2 * math.log2(width) + 3 * math.log2(classes)) / 5)
    layers.adopt(config, head.conv_hyperparams, "mask/*kernel")
    return dict(
        name="resized",
        size=head.mask_height,
        channels=head.mask_prediction_conv_depth or usual,
        depth=max(head.mask_prediction_num_conv_layers - 1, 0),
        activation=layers.activation(head.conv_hyperparams),
        class_agnostic=head.masks_are_class_agnostic,
    )


def read_faster_rcnn(config: ConfigDict, rcnn: Fields) -> None:
    model, stages = config.model, 1 if rcnn.first_stage_only else rcnn.number_of_stages
    if stages not in (1, 2, 3):
        raise rcnn.refuse("number_of_stages", "Give 1, 2 or 3.")
    model.name = "faster_rcnn"
    _read_extractor(config, rcnn.feature_extractor)
    layers.read_resizer(config, rcnn.image_resizer, pads_pixels=True)
    model.frame = "image" if config.data.buckets else "canvas"
    _read_first_stage(config, rcnn)
    if stages == 1:
        model.proposals_only, model.scores = True, dict(clip="after_nms")
        rcnn.ignore("there is no second stage", *rcnn.names(r"second_|maxpool|initial_crop|hard_"))
        return
    _, head = rcnn.second_stage_box_predictor.choice("mask_rcnn_box_predictor")
    _read_second_stage(config, rcnn, head)
    if stages == 2:
        head.ignore("number_of_stages is 2", *head.names(r"mask|conv|predict_instance"))
        rcnn.ignore("number_of_stages is 2", "second_stage_mask_prediction_loss_weight")
        return
    if not head.predict_instance_masks:
        raise rcnn.error("number_of_stages", "is 3, which needs predict_instance_masks: true.")
    model.name, config.data.masks = "mask_rcnn", True
    model.update(mask_pooler=model.pooler.to_dict(), mask_from_last_stage=True, mask_corners=True)
    model.mask_head = _mask_head(config, head, rcnn.num_classes)
    model.mask_weight = rcnn.second_stage_mask_prediction_loss_weight
