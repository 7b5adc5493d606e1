"""The inputs of the recorded models: their configs, weights, image and objects.

Weights follow from their names, so none are stored. This file runs on Python 3.7 too.
"""

import zlib

import numpy as np

BOXES = np.array([[0.1, 0.1, 0.6, 0.45], [0.3, 0.4, 0.95, 0.9], [0.05, 0.6, 0.35, 0.85]], "f4")
LABELS = np.array([0, 2, 1])
# The share of an object that a window covers, its aspect ratios and its areas.
CROPS = {
    "wide": (0.0, (0.75, 3.0), (0.75, 1.0)),
    "loose": (0.3, (0.5, 2.0), (0.1, 1.0)),
    "tight": (1.0, (0.5, 2.0), (0.1, 1.0)),
}


def image():
    coarse = np.random.RandomState(0).randint(0, 200, (12, 15, 3)).repeat(10, 0).repeat(10, 1)
    return (coarse + np.random.RandomState(1).randint(0, 56, coarse.shape)).astype(np.uint8)


def weights(name, shape):
    """Scaled so that activations neither die out nor saturate."""
    rng, leaf = np.random.RandomState(zlib.crc32(name.encode())), name.split("/")[-1]
    if leaf in ("gamma", "moving_variance"):
        closes_a_sum = leaf == "gamma" and any(x in name for x in ("conv3/", "_3_bn", "project"))
        return rng.uniform(0.8, 1.2, shape).astype("f4") * (0.4 if closes_a_sum else 1)
    if len(shape) == 1:
        return rng.uniform(-0.2, 0.2, shape).astype("f4")
    inputs = np.prod(shape[: 2 if "depthwise_" in leaf else -1])
    gain = 1 / 60 if tuple(shape) == (7, 7, 3, 64) else 0.8 if "wise_" in leaf else 1
    gain *= (
        0.4 if any(x in name for x in ("BoxEncodingP", "ClassPredictor", "/BoxPredictor/")) else 1
    )
    gain *= 0.15 if shape[0] == 2048 else 1
    return (rng.uniform(-1, 1, shape) * gain * np.sqrt(5 / inputs)).astype("f4")


def _layers(weight, epsilon=0.001, activation="RELU_6", norm="scale: true"):
    norm = norm and f"batch_norm {{ {norm} epsilon: {epsilon} }}"
    return f"""conv_hyperparams {{
      activation: {activation} {norm} regularizer {{ l2_regularizer {{ weight: {weight} }} }}
      initializer {{ truncated_normal_initializer {{ stddev: 0.03 }} }} }}"""


_NMS = """batch_non_max_suppression {
  score_threshold: 1e-8 iou_threshold: 0.6 max_detections_per_class: 8 max_total_detections: 20 }"""
_MINER = "hard_example_miner { num_hard_examples: 40 iou_threshold: 0.7 loss_type: BOTH }"
_RATIO = """hard_example_miner {
  num_hard_examples: 3000 iou_threshold: 0.99 loss_type: CLASSIFICATION
  max_negatives_per_positive: 3 }"""
_OVERRIDE = "override_base_feature_extractor_hyperparams: true"


def ssd(kind, extractor="", head="", loss="weighted_sigmoid {}", miner="", more="", **layers):
    if "fpn" in kind:
        size, anchors = (160, 192), "multiscale_anchor_generator { aspect_ratios: [1, 2, 0.5] }"
        predictor = "weight_shared_convolutional_box_predictor"
        head += " depth: 16 num_layers_before_predictor: 2"
        extractor += " fpn { additional_layer_depth: 64 }"
    else:
        size, anchors = (100, 135), "ssd_anchor_generator { aspect_ratios: [1, 2, 0.5, 3, 0.3333] }"
        predictor = "convolutional_box_predictor"
    return f"""model {{ ssd {{
      num_classes: 3 {more}
      image_resizer {{ fixed_shape_resizer {{ height: {size[0]} width: {size[1]} }} }}
      feature_extractor {{ type: "{kind}" {extractor} {_layers(1e-4, 0.01, **layers)} }}
      box_coder {{ faster_rcnn_box_coder {{ y_scale: 8 x_scale: 10 width_scale: 4 }} }}
      matcher {{ argmax_matcher {{ unmatched_threshold: 0.4 force_match_for_each_row: true }} }}
      similarity_calculator {{ iou_similarity {{}} }}
      anchor_generator {{ {anchors} }}
      box_predictor {{ {predictor} {{
        use_dropout: false {head} {_layers(3e-4, 0.02, **layers)} }} }}
      loss {{ classification_loss {{ {loss} }} {miner} classification_weight: 0.7
        localization_loss {{ weighted_smooth_l1 {{ delta: 0.5 }} }} localization_weight: 1.5 }}
      post_processing {{ {_NMS} score_converter: {"SOFTMAX" if "softmax" in loss else "SIGMOID"} }}
    }} }}"""


def faster_rcnn(kind, stride=16, resizer="", head="", more=""):
    """Its samples hold every anchor and proposal, so that its losses owe nothing to chance."""
    dense = _layers(2e-4, norm="").replace("conv_hyperparams {", "fc_hyperparams { op: FC")
    return f"""model {{ faster_rcnn {{
      num_classes: 3 {more}
      image_resizer {{
        keep_aspect_ratio_resizer {{ min_dimension: 99 max_dimension: 144 {resizer} }} }}
      feature_extractor {{ type: "{kind}" first_stage_features_stride: {stride} }}
      first_stage_anchor_generator {{ grid_anchor_generator {{
        height: 48 width: 48 scales: [0.7, 1, 1.3] aspect_ratios: [0.5, 1]
        height_stride: {stride} width_stride: {stride} }} }}
      first_stage_box_predictor_{_layers(1e-4, norm="")}
      first_stage_box_predictor_depth: 32 first_stage_minibatch_size: 2000
      first_stage_max_proposals: 60 first_stage_localization_loss_weight: 2
      first_stage_objectness_loss_weight: 0.8
      initial_crop_size: 10 maxpool_kernel_size: 2 maxpool_stride: 2
      use_matmul_crop_and_resize: true resize_masks: false
      second_stage_box_predictor {{ mask_rcnn_box_predictor {{ {dense} {head} }} }}
      second_stage_batch_size: 60 second_stage_balance_fraction: 1
      second_stage_localization_loss_weight: 2 second_stage_classification_loss_weight: 0.9
      second_stage_post_processing {{ {_NMS} score_converter: SOFTMAX }}
    }} }}"""


_MASKS = f"""predict_instance_masks: true mask_height: 11 mask_width: 11
  mask_prediction_conv_depth: 0 mask_prediction_num_conv_layers: 3
  {_layers(1e-4, activation="RELU", norm="")}"""
_LITE = "use_depthwise: true"
_FOCAL = dict(
    loss="weighted_sigmoid_focal { alpha: 0.25 }",
    more="encode_background_as_zeros: true normalize_loc_loss_by_codesize: true",
)
CONFIGS = {
    "tf1_ssd_mobilenet_v1": ssd("ssd_mobilenet_v1", "depth_multiplier: 0.3", miner=_RATIO),
    "tf1_ssdlite_mobilenet_v2": ssd(
        "ssd_mobilenet_v2",
        f"depth_multiplier: 0.25 use_explicit_padding: true {_LITE}",
        f"kernel_size: 3 {_LITE}",
        "weighted_softmax {}",
        _MINER,
    ),
    "tf1_ssd_mobilenet_v1_fpn": ssd(
        "ssd_mobilenet_v1_fpn", f"depth_multiplier: 0.25 {_OVERRIDE}", activation="RELU", **_FOCAL
    ),
    "tf1_ssd_mobilenet_v2_fpnlite": ssd(
        "ssd_mobilenet_v2_fpn",
        f"depth_multiplier: 0.5 {_LITE} {_OVERRIDE}",
        f"share_prediction_tower: true {_LITE}",
        **_FOCAL,
    ),
    "tf1_ssd_resnet50_fpn": ssd("ssd_resnet50_v1_fpn", _OVERRIDE, **_FOCAL),
    "tf1_ssd_inception_v2": ssd(
        "ssd_inception_v2",
        f"depth_multiplier: 0.25 {_OVERRIDE}",
        "kernel_size: 3",
        more="negative_class_weight: 0.5 normalize_loss_by_num_matches: false",
        norm="scale: false",
    ),
    "tf1_faster_rcnn_resnet101": faster_rcnn("faster_rcnn_resnet101"),
    "tf1_faster_rcnn_inception_v2": faster_rcnn(
        "faster_rcnn_inception_v2", more=_MINER.replace("40", "6")
    ),
    "tf1_mask_rcnn_resnet50_atrous": faster_rcnn(
        "faster_rcnn_resnet50", 8, "", _MASKS, "number_of_stages: 3 first_stage_atrous_rate: 2"
    ),
    "tf2_ssd_mobilenet_v1": ssd("ssd_mobilenet_v1_keras", "depth_multiplier: 0.6", miner=_MINER),
    "tf2_ssd_mobilenet_v1_fpnlite": ssd(
        "ssd_mobilenet_v1_fpn_keras", f"depth_multiplier: 0.5 {_LITE} {_OVERRIDE}", _LITE, **_FOCAL
    ),
    "tf2_ssdlite_mobilenet_v2": ssd(
        "ssd_mobilenet_v2_keras",
        f"depth_multiplier: 0.35 {_LITE}",
        f"kernel_size: 3 {_LITE}",
        more="add_background_class: false encode_background_as_zeros: true",
        activation="SWISH",
    ),
    "tf2_ssd_resnet50_fpn": ssd("ssd_resnet50_v1_fpn_keras", _OVERRIDE, **_FOCAL),
    "tf2_mask_rcnn_resnet50": faster_rcnn(
        "faster_rcnn_resnet50_keras", 16, "", _MASKS, "number_of_stages: 3"
    ),
    "tf2_faster_rcnn_resnet50_padded": faster_rcnn(
        "faster_rcnn_resnet50_keras",
        16,
        "pad_to_max_dimension: true per_channel_pad_value: [10, 20, 30]",
        "share_box_across_classes: true",
        "clip_anchors_to_image: true",
    ),
}
# Those whose checkpoints are stored as TensorFlow wrote them.
_THIN = "depth_multiplier: 0.01 min_depth: 4 num_layers: 3"
SAVED = {
    name: ssd(kind, _THIN).replace("ssd_anchor_generator {", "ssd_anchor_generator { num_layers: 3")
    for name, kind in (("tf1_saved", "ssd_mobilenet_v1"), ("tf2_saved", "ssd_mobilenet_v1_keras"))
}
