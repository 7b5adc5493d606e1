"""What both kinds of model share: hyperparameters, resizers, miners and post-processing."""

from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jaxdet.interop.tfod.pipeline import Fields

Section = dict[str, Any]
GLOROT: Section = dict(name="glorot")  # TF's default.
# Input from -1 to 1; and less ImageNet's mean, unscaled.
CENTRED = dict(mean=(0.5,) * 3, std=(0.5,) * 3)
MEANLESS = dict(mean=(123.68 / 255, 116.779 / 255, 103.939 / 255), std=(1 / 255,) * 3)
RESNET_NORM = dict(norm_momentum=0.997, norm_epsilon=1e-5)
MOBILE_NORM = dict(norm_momentum=0.9997, norm_epsilon=1e-3)
_ACTIVATIONS = {"NONE": "linear", "RELU": "relu", "RELU_6": "relu6", "SWISH": "swish"}
_RESAMPLE = {
    "BILINEAR": "tf_bilinear",
    "NEAREST_NEIGHBOR": "tf_nearest",
    "BICUBIC": "tf_bicubic",
    "AREA": "tf_area",
}


def resnet_initializer(keras: bool) -> Section:
    return dict(name="variance_scaling", scale=1.0 if keras else 2.0)


def add_rule(config: ConfigDict, pattern: str, initializer: Section, **penalty: float) -> None:
    """Of the rules that match a kernel, the one added first counts."""
    config.init.rules += (initializer | dict(of=pattern),)
    for kind in ("l1", "l2"):
        config.train[kind] += ((pattern, penalty.get(kind, 0.0)),)


def adopt(config: ConfigDict, hyperparams: Fields, *patterns: str) -> None:
    """Give its initialiser and its regulariser to some kernels."""
    kinds = "truncated_normal", "random_normal", "variance_scaling"
    kind, x = hyperparams.initializer.choice(*(f"{kind}_initializer" for kind in kinds), default="")
    if kind == "variance_scaling_initializer":
        drawn = dict(
            name="variance_scaling", scale=x.factor, mode=x.mode.lower(), uniform=x.uniform
        )
    elif kind:
        drawn = dict(name="normal", mean=x.mean, stddev=x.stddev, truncated="truncated" in kind)
    else:
        drawn = GLOROT
    kind, x = hyperparams.regularizer.choice("l1_regularizer", "l2_regularizer", default="")
    penalty = {kind[:2]: x.weight} if kind else {}
    for pattern in patterns:
        add_rule(config, pattern, drawn, **penalty)


def activation(hyperparams: Fields) -> str:
    return _ACTIVATIONS[hyperparams.activation]


def norm_style(hyperparams: Fields, frozen: bool) -> Section:
    """Empty where its layers have no batch norm."""
    kind, norm = hyperparams.choice("batch_norm", "sync_batch_norm", default="")
    if not kind:
        return {}
    return dict(
        norm_momentum=norm.decay,
        norm_epsilon=norm.epsilon,
        norm_scale=norm.scale,
        norm_stored=not norm.train or frozen,
    )


def read_resizer(config: ConfigDict, section: Fields, pads_pixels: bool) -> None:
    """Faster R-CNN pads the pixels. SSD pads once it has normalised them, in those units."""
    kind, resizer = section.choice("fixed_shape_resizer", "keep_aspect_ratio_resizer")
    data = config.data
    data.resample = _RESAMPLE[resizer.resize_method]
    config.model.backbone.greyscale = resizer.convert_to_grayscale
    if resizer.convert_to_grayscale and pads_pixels and "layout" in config.model.backbone:
        config.model.backbone.mean = (0.0,) * 3  # A ResNet takes the mean from colour alone.
    if kind == "fixed_shape_resizer":
        data.size = resizer.height, resizer.width
        return
    if resizer.min_dimension > resizer.max_dimension:
        raise resizer.error("min_dimension", "is above max_dimension.")
    data.size, data.resize = (resizer.min_dimension, resizer.max_dimension), "shorter_side"
    mean, std = (255 * np.array(config.model.backbone[name]) for name in ("mean", "std"))
    fill = mean  # The padding of buckets is like a convolution's own.
    if resizer.pad_to_max_dimension:
        data.buckets, values = 0, np.array(resizer.per_channel_pad_value or (0, 0, 0))
        if len(values) != 3:
            raise resizer.refuse("per_channel_pad_value", "Give three numbers.")
        fill = values if pads_pixels else mean + std * values
    else:
        resizer.ignore("pad_to_max_dimension is off", "per_channel_pad_value")
    data.fill = tuple(fill.round(5).tolist())


def mining(owner: Fields, by_ratio: bool) -> Section:
    """Only SSD tells its miner which examples are negative."""
    if not owner.has("hard_example_miner"):
        return {}
    miner, kinds = owner.hard_example_miner, {"CLASSIFICATION": "class", "LOCALIZATION": "box"}
    settings = dict(
        max_examples=miner.num_hard_examples,
        iou_threshold=miner.iou_threshold,
        by=kinds.get(miner.loss_type, "both"),
    )
    ratio = "max_negatives_per_positive", "min_negatives_per_image"
    if not by_ratio:
        miner.ignore("TensorFlow makes no use of it in Faster R-CNN", *ratio)
        return settings
    most, least = (getattr(miner, name) for name in ratio)
    return settings | dict(negatives_per_positive=most, min_negatives=least)


def class_loss(section: Fields, default: str | None = None) -> Section:
    kinds = "weighted_sigmoid", "weighted_softmax", "weighted_sigmoid_focal"
    kind, loss = section.choice(*kinds, default=default)
    if kind == "weighted_softmax":
        return dict(name="softmax", temperature=loss.logit_scale)
    if kind == "weighted_sigmoid":
        return dict(name="sigmoid")
    return dict(name="focal", alpha=loss.alpha if loss.has("alpha") else None, gamma=loss.gamma)


def read_post_processing(model: ConfigDict, section: Fields) -> None:
    if section.score_converter == "IDENTITY":
        raise section.refuse("score_converter", "Scores lie in 0 to 1: give SIGMOID or SOFTMAX.")
    function, nms = section.score_converter.lower(), section.batch_non_max_suppression
    model.scores = dict(function=function, temperature=section.logit_scale, clip="after_nms")
    model.nms = dict(
        score_threshold=nms.score_threshold,
        iou_threshold=nms.iou_threshold,
        max_per_class=nms.max_detections_per_class,
        max_detections=nms.max_total_detections,
        class_agnostic=nms.use_class_agnostic_nms,
        soft_sigma=nms.soft_nms_sigma,
    )


def dropout(predictor: Fields) -> float:
    if predictor.use_dropout:
        return round(1 - predictor.dropout_keep_probability, 7)
    predictor.ignore("use_dropout is off", "dropout_keep_probability")
    return 0.0
