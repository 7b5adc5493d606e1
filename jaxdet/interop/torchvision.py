"""torchvision's detectors as variables of ours: Faster and Mask R-CNN, RetinaNet and SSD300.

Its published files are older than its code, and name some layers another way. Both ways are read.
"""

import contextlib
import logging
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
from flax import traverse_util
from ml_collections import ConfigDict

from jaxdet.data.files import read_lines
from jaxdet.data.options import ReadOptions
from jaxdet.errors import UserError, first_few
from jaxdet.interop.class_names import class_columns, distinct, unnamed
from jaxdet.interop.files import existing
from jaxdet.interop.state_dicts import read_state_dict
from jaxdet.transfer import Weights

log = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]

_BRANCHES = {"classification": "class", "regression": "box"}
# torchvision numbers every convolution, activation and pool of VGG in one sequence.
_VGG = {
    **{f"features.{i}": f"conv1_{k}" for k, i in enumerate((0, 2), 1)},
    **{f"features.{i}": f"conv2_{k}" for k, i in enumerate((5, 7), 1)},
    **{f"features.{i}": f"conv3_{k}" for k, i in enumerate((10, 12, 14), 1)},
    **{f"features.{i}": f"conv4_{k}" for k, i in enumerate((17, 19, 21), 1)},
    **{f"extra.0.{i}": f"conv5_{k}" for k, i in enumerate((1, 3, 5), 1)},
    **{"extra.0.7.1": "fc6", "extra.0.7.3": "fc7"},
}
_BLOCK, _HEAD = r"backbone\.body\.(layer\d)\.(\d+)", r"head\.(classification|regression)_head"
# From their layer to ours.
_LAYERS: dict[str, str | Callable[[re.Match], str]] = {
    r"backbone\.body\.conv1": "backbone/stem/conv",
    r"backbone\.body\.bn1": "backbone/stem/norm",
    _BLOCK + r"\.conv(\d)": r"backbone/\1_\2/unit\3/conv",
    _BLOCK + r"\.bn(\d)": r"backbone/\1_\2/unit\3/norm",
    _BLOCK + r"\.downsample\.0": r"backbone/\1_\2/shortcut/conv",
    _BLOCK + r"\.downsample\.1": r"backbone/\1_\2/shortcut/norm",
    rf"backbone\.({'|'.join(map(re.escape, _VGG))})": lambda m: f"backbone/{_VGG[m[1]]}/conv",
    r"backbone\.extra\.([1-9])\.0": lambda m: f"neck/reduce{int(m[1]) - 1}/conv",
    r"backbone\.extra\.([1-9])\.2": lambda m: f"neck/extra{int(m[1]) - 1}/conv",
    r"backbone\.fpn\.inner_blocks\.(\d)(\.0)?": r"neck/lateral\1",
    r"backbone\.fpn\.layer_blocks\.(\d)(\.0)?": r"neck/smooth\1",
    r"backbone\.fpn\.extra_blocks\.p([67])": lambda m: f"neck/extra{int(m[1]) - 6}",
    _HEAD + r"\.module_list\.(\d)": lambda m: f"head/{_BRANCHES[m[1]]}{m[2]}",
    _HEAD + r"\.conv\.(\d)\.0": lambda m: f"head/{_BRANCHES[m[1]]}_tower{m[2]}",
    _HEAD + r"\.conv\.([0246])": lambda m: f"head/{_BRANCHES[m[1]]}_tower{int(m[2]) // 2}",
    _HEAD + r"\.(cls_logits|bbox_reg)": lambda m: f"head/{_BRANCHES[m[1]]}",
    r"rpn\.head\.conv(\.0\.0)?": "rpn/conv",
    r"rpn\.head\.cls_logits": "rpn/object",
    r"rpn\.head\.bbox_pred": "rpn/box",
    r"roi_heads\.box_head\.fc([67])": lambda m: f"head/dense{int(m[1]) - 6}",
    r"roi_heads\.box_predictor\.cls_score": "head/class",
    r"roi_heads\.box_predictor\.bbox_pred": "head/box",
    r"roi_heads\.mask_head\.(\d)\.0": r"mask/block\1/conv",
    r"roi_heads\.mask_head\.mask_fcn(\d)": lambda m: f"mask/block{int(m[1]) - 1}/conv",
    r"roi_heads\.mask_predictor\.conv5_mask": "mask/upsample",
    r"roi_heads\.mask_predictor\.mask_fcn_logits": "mask",
}
_RPN = "params/rpn/conv/kernel"
# An array that only one architecture has, and the config that is that architecture.
_CONFIGS = {
    "params/mask/upsample/kernel": "mask_rcnn:torchvision",
    _RPN: "faster_rcnn:torchvision",
    "params/head/class_tower0/kernel": "retinanet:torchvision",
    "params/backbone/scale": "ssd:torchvision",
}
_MODELS = "fasterrcnn_resnet50_fpn, maskrcnn_resnet50_fpn, retinanet_resnet50_fpn and ssd300_vgg16"
# COCO's classes by their ids, from 1. Ten ids were never annotated, so no model has learnt them.
_COCO = (
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,N/A,"
    "stop sign,parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,N/A,"
    "backpack,umbrella,N/A,N/A,handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,"
    "baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,N/A,wine glass,cup,fork,"
    "knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,"
    "couch,potted plant,bed,N/A,dining table,N/A,N/A,toilet,N/A,tv,laptop,mouse,remote,keyboard,"
    "cell phone,microwave,oven,toaster,sink,refrigerator,N/A,book,clock,vase,scissors,teddy bear,"
    "hair drier,toothbrush"
)
_BACKGROUND = "__background__"


def _our_name(name: str) -> str | None:
    if name == "backbone.scale_weight":
        return "params/backbone/scale"
    theirs, _, leaf = name.rpartition(".")
    for pattern, ours in _LAYERS.items():
        if match := re.fullmatch(pattern, theirs):
            layer = match.expand(ours) if isinstance(ours, str) else ours(match)
            return {
                "weight": f"params/{layer}/{'scale' if layer.endswith('norm') else 'kernel'}",
                "bias": f"params/{layer}/bias",
                "running_mean": f"batch_stats/{layer}/mean",
                "running_var": f"batch_stats/{layer}/var",
            }.get(leaf)
    return None


def _arranged(name: str, x: np.ndarray, arrays: Arrays) -> np.ndarray:
    """`x` and `arrays` have their outputs last already. Some layers also order them another way."""
    layer, inputs = name.rpartition("/")[0].removeprefix("params/"), x.shape[:-1]
    if name == "params/head/dense0/kernel":  # A crop is flattened channel by channel.
        channels = arrays[_RPN].shape[2]
        return x.reshape(channels, -1, x.shape[1]).swapaxes(0, 1).reshape(x.shape)
    if layer == "head/box" and _RPN in arrays:  # The background has a box too.
        return x.reshape(*inputs, -1, 4)[..., 1:, :].swapaxes(-1, -2).reshape(*inputs, -1)
    if layer == "mask":
        return (x[0, 0] if inputs else x)[..., 1:]
    if layer == "mask/upsample":  # Transposed, so its inputs and outputs have changed places.
        return x.transpose(3, 0, 1, 2).reshape(1, 1, x.shape[3], -1) if inputs else np.tile(x, 4)
    if match := re.fullmatch(r"head/(?:class|box)(\d)", layer):
        # SSD's shape between two scales is the second there, and the last here.
        count = len(arrays[f"params/head/box{match[1]}/bias"]) // 4
        return x.reshape(*inputs, count, -1)[..., [0, *range(2, count), 1], :].reshape(x.shape)
    return x


def column_names(columns: int, file: str) -> tuple[str, ...]:
    """A name for each label. Label 0, the background, need not be in the file."""
    coco = [_BACKGROUND, *_COCO.split(",")]
    if not file and columns != len(coco):
        return unnamed(range(columns))
    if not file:
        log.info("The weights have COCO's 91 labels, and take its names. --names gives others.")
        return distinct(coco)
    names = read_lines(path := existing(file, "--names"), ReadOptions())
    if 0 < len(names) == columns - 1 and names[0].strip("_").lower() != "background":
        names.insert(0, _BACKGROUND)
    if len(names) != columns:
        raise UserError(
            f"--names: {path} has {len(names)} lines, but the weights have {columns - 1} "
            "classes and a background. Give one name a line, in the order of their labels."
            + ("\nCOCO's own weights need no --names." if columns == len(coco) else "")
        )
    return distinct(names)


def read_weights(path: Path, config: ConfigDict) -> Weights:
    """An array that is not understood keeps its own name, and so fits no model."""
    stored, arrays, sources = read_state_dict(path), {}, {}
    counters = {name for name in stored if name.endswith(".num_batches_tracked")}
    for theirs, x in stored.items():
        if theirs not in counters:
            ours = _our_name(theirs) or f"unknown/unknown/{theirs.replace('/', '.')}"
            sources[ours] = theirs
            arrays[ours] = x.transpose(2, 3, 1, 0) if x.ndim == 4 else x.T
    if not (variant := next((v for name, v in _CONFIGS.items() if name in arrays), None)):
        raise UserError(
            f"{path} is not one of torchvision's detectors: it holds "
            f"{first_few(list(stored), 3) or 'no arrays'}.\nImageNet weights go in init.backbone."
        )
    variables = dict(arrays)
    for name, x in arrays.items():
        with contextlib.suppress(ValueError, IndexError, KeyError):  # It shows as a misfit.
            variables[name] = _arranged(name, x, arrays)
    # Only a frozen batch norm, which counts no batches, can have had an epsilon of 0.
    if counters and config.model.get("style", {}).get("norm_epsilon") == 0:
        variables |= {name: x + 1e-5 for name, x in arrays.items() if name.endswith("/var")}
    columns = class_columns(arrays, is_two_stage=_RPN in arrays)
    labels = column_names(columns, config.init.names) if columns else ()
    # RetinaNet has a sigmoid for label 0 as for any other, and can detect it.
    class_names = labels if variant.startswith("retinanet") else labels[1:]
    tree = traverse_util.unflatten_dict(variables, sep="/")
    is_known = "unknown" not in tree
    advice = f"They are meant for --config={variant}." if is_known else f"jaxdet reads {_MODELS}."
    return Weights(str(path), tree, class_names, advice, sources)


def has_conventions(config: ConfigDict) -> bool:
    """Whether it stems from a `torchvision` variant, as its anchors tell."""
    anchors = config.model.get("anchors", {})
    return anchors.get("name") == "rounded" or bool(anchors.get("clip"))
