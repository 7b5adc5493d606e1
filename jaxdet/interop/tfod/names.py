"""What TensorFlow calls each of a model's variables: slim in TF1, and Keras in TF2.

Keras names are given from the point on where they are the same in every version.
"""

import re
from collections.abc import Collection

from ml_collections import ConfigDict

from jaxdet.nets.backbones.mobilenet import V1_BLOCKS, V2_BLOCKS

VariablePath = tuple[str, ...]
Layer = tuple[str, str]  # The name of a convolution, and that of its batch norm.

_NORM = {"scale": "gamma", "bias": "beta", "mean": "moving_mean", "var": "moving_variance"}
_PREDICTORS = {"box": "BoxEncodingPredictor", "class": "ClassPredictor", "object": "ClassPredictor"}
# Per backbone: its scope, its last map, and the number of its last layer.
_SLIM = {
    "mobilenet_v1": ("MobilenetV1", "Conv2d_13_pointwise", 13),
    "mobilenet_v2": ("MobilenetV2", "layer_19", 19),
    "inception_v2": ("InceptionV2", "Mixed_5c", 0),
}


def _slim(name: str) -> Layer:
    return name, f"{name}/BatchNorm"


def _architecture(model: ConfigDict) -> tuple[str, str, int]:
    return _SLIM.get(model.backbone.name) or (f"resnet_v1_{model.backbone.depth}", "", 0)


def _mobilenet_v1(block: str, part: str, keras: bool) -> Layer:
    if block == "stem":
        return ("conv1", "conv1_bn") if keras else _slim("Conv2d_0")
    number, kind = 1 + list(V1_BLOCKS).index(block), "depth" if part == "depthwise" else "point"
    name = f"conv_{kind[0]}w_{number}"
    return (name, f"{name}_bn") if keras else _slim(f"Conv2d_{number}_{kind}wise")


def _mobilenet_v2(block: str, part: str, keras: bool) -> Layer:
    if block == "stem":
        return ("Conv1", "bn_Conv1") if keras else _slim("Conv")
    if block == "top":
        return ("Conv_1", "Conv_1_bn") if keras else _slim("Conv_1")
    number = list(V2_BLOCKS).index(block)
    if not keras:
        return _slim(f"expanded_conv{f'_{number}' if number else ''}/{part}")
    name = f"block_{number}_{part}" if number else f"expanded_conv_{part}"
    return name, f"{name}_BN"


def _resnet(block: str, part: str, keras: bool) -> Layer:
    if block == "stem":
        return ("conv1_conv", "conv1_bn") if keras else _slim("conv1")
    stage, unit = map(int, re.findall(r"\d+", block))
    if not keras:
        return _slim(f"block{stage}/unit_{unit + 1}/bottleneck_v1/{part.replace('unit', 'conv')}")
    name = f"conv{stage + 1}_block{unit + 1}_{0 if part == 'shortcut' else part[-1]}"
    return f"{name}_conv", f"{name}_bn"


def _inception_v2(block: str, part: str, keras: bool) -> Layer:
    if not block.startswith("mixed"):
        return _slim("Conv2d_" + {"stem": "1a_7x7", "reduce": "2b_1x1", "expand": "2c_3x3"}[block])
    branch, i = map(int, re.findall(r"\d", part))
    name = "0b_1x1" if branch == 3 else ("0a_1x1", "0b_3x3", "0c_3x3")[i]
    name = "1a_3x3" if block.endswith("a") and i == branch + 1 else name
    return _slim(f"Mixed_{block[-2:]}/Branch_{branch}/Conv2d_{name}")


_BACKBONES = {
    "mobilenet_v1": _mobilenet_v1,
    "mobilenet_v2": _mobilenet_v2,
    "inception_v2": _inception_v2,
}


def _neck(model: ConfigDict, block: str, keras: bool) -> Layer:
    neck, (_, last_map, last) = model.neck, _architecture(model)
    kind, i = block.rstrip("0123456789"), int(re.sub(r"\D", "", block))
    if neck.name == "fpn_lite":
        extra = f"bottom_up_Conv2d_{last + 1 + i}" if last else f"bottom_up_block{5 + i}"
        name = dict(lateral=f"projection_{i + 1}", smooth=f"smoothing_{i + 1}", extra=extra)[kind]
        if not keras:
            return _slim(f"fpn/{name}")
        ending = "" if kind == "lateral" else "_depthwise_conv" if neck.separable else "_conv"
        return name + ending, f"{name}_batchnorm"
    if kind == "reduce":
        name = f"{last_map}_1_Conv2d_{i + 2}_1x1_{neck.reduced[i]}"
    else:
        name = f"{last_map}_2_Conv2d_{i + 2}_3x3_s2_{neck.widths[i]}"
        name += "_depthwise" if kind == "depthwise" else ""
    return (f"{name}_conv", f"{name}_batchnorm") if keras else _slim(name)


def _predictor(branch: str, level: str, keras: bool) -> str:
    scope = f"Convolutional{'Box' if branch == 'box' else 'Class'}Head" if keras else "BoxPredictor"
    return f"{scope}_{level}/{_PREDICTORS[branch]}"


def _ssd_head(block: str, keras: bool) -> Layer:
    if found := re.fullmatch(r"(box|class)(\d+)(_depthwise)?", block):
        name = _predictor(found[1], found[2], keras) + (found[3] or "")
        return (name, f"{name}_batchnorm") if keras else _slim(name)
    scope = "" if keras else "WeightSharedConvolutionalBoxPredictor/"
    if found := re.fullmatch(r"(?:(box|class)_)?tower(\d+)(?:_norm(\d+))?", block):
        name = f"{scope}{(found[1] or '').title()}PredictionTower/conv2d_{found[2]}"
        return name, f"{name}/BatchNorm/feature_{found[3]}"
    scope = scope or f"WeightSharedConvolutional{block.title()}Head/"
    return f"{scope}{block.title()}Predictor", ""


def _rcnn_head(model: ConfigDict, part: str, block: str, keras: bool) -> str:
    if (part, block) == ("rpn", "conv"):
        return "RPNConv" if keras else "Conv"
    if part == "rpn" and keras:
        return _predictor(block, "0", keras)
    if part == "rpn":
        return f"FirstStageBoxPredictor/{_PREDICTORS[block]}"
    if part == "head":
        name = _PREDICTORS[block]
        return f"{name}_dense" if keras else f"SecondStageBoxPredictor/{name}"
    depth = model.mask_head.depth
    number = 0 if block.startswith("first") else int(block[4:]) if "conv" in block else depth
    if keras:
        return "MaskPredictor_last_conv2d" if number == depth else f"MaskPredictor_conv2d_{number}"
    return "SecondStageBoxPredictor/Conv" + (f"_{number}" if number else "")


def _layer(model: ConfigDict, path: VariablePath, keras: bool) -> Layer:
    part, block = path[:2]
    if part == "backbone":
        layer = _BACKBONES.get(model.backbone.name, _resnet)(block, path[2], keras)
    elif part == "neck":
        layer = _neck(model, block, keras)
    elif model.name == "ssd":
        return _ssd_head(block, keras)
    else:
        return _rcnn_head(model, part, block, keras), ""
    if keras:
        return layer
    stage = "SecondStage" if block.startswith(("layer4", "mixed5")) else "FirstStage"
    scope = f"{'' if model.name == 'ssd' else stage}FeatureExtractor/{_architecture(model)[0]}"
    return f"{scope}/{layer[0]}", f"{scope}/{layer[1]}"


def foreign_names(
    model: ConfigDict, paths: Collection[VariablePath], keras: bool
) -> dict[VariablePath, str]:
    """For variables of a translated model, by their paths without the collection."""
    names = {}
    for path in paths:
        (conv, norm), leaf = _layer(model, path, keras), path[-1].removeprefix("first_")
        if "norm" in path[-2]:
            names[path] = f"{norm}/{_NORM[leaf]}"
            continue
        if leaf == "kernel" and (*path[:-1], "depthwise_kernel") in paths:
            leaf = "pointwise_kernel"
        elif leaf == "kernel" and any("depthwise" in name for name in path):
            leaf = "depthwise_kernel"
        leaf = leaf if keras else leaf.replace("kernel", "weights").replace("bias", "biases")
        names[path] = f"{conv}/{leaf}"
    return names
