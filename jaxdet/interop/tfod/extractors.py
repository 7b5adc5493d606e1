"""An SSD's `feature_extractor`, as a backbone and a neck."""

import re

from ml_collections import ConfigDict

from jaxdet.interop.tfod import layers
from jaxdet.interop.tfod.layers import Section
from jaxdet.interop.tfod.pipeline import Fields
from jaxdet.nets.backbones.mobilenet import V1_BLOCKS, V2_BLOCKS, scaled_width

_TYPE = re.compile(
    r"ssd_((mobilenet_v[12](_fpn)?|resnet(50|101|152)_v1_fpn)(_keras)?|inception_v2)"
)
_BACKBONE = re.compile(r"mobilenet_v\d|resnet\d+|inception_v2")
_TAPPED = {"mobilenet_v1": "c4", "mobilenet_v2": "c4_expanded", "inception_v2": "c4_early"}
_USUAL_WIDTHS = (32, *V1_BLOCKS.values()), (32, *V2_BLOCKS.values(), 1280)
_EXTRA_WIDTHS = (512, 256, 256, 128)


def _scaled(extractor: Fields, channels: int) -> int:
    return max(int(channels * extractor.depth_multiplier), extractor.min_depth)


def _mobilenet_v1(extractor: Fields, keras: bool, is_lite_fpn: bool) -> Section:
    usual = [32, *V1_BLOCKS.values()]
    if keras:  # It applies the multiplier twice.
        usual = [int(channels * extractor.depth_multiplier) for channels in usual]
    if is_lite_fpn:
        usual[-2:] = 512, 256
    return dict(widths=tuple(_scaled(extractor, channels) for channels in usual))


def _mobilenet_v2(extractor: Fields, keras: bool, is_lite_fpn: bool) -> Section:
    factor, least = extractor.depth_multiplier, extractor.min_depth
    scaled = [scaled_width(channels, factor) for channels in (32, *V2_BLOCKS.values())]
    top = scaled_width(1280, min(factor, 1)) if keras else scaled_width(1280, factor)
    top = scaled_width(256, factor) if is_lite_fpn and not keras else top
    # Keras decides on a skip connection before `min_depth` raises the block's width.
    raised = (name for name, width in zip(V2_BLOCKS, scaled[1:], strict=True) if width < least)
    widths = tuple(max(width, least) for width in (*scaled, top))
    return dict(widths=widths, no_skip=tuple(raised) if keras else ())


def _read_backbone(
    config: ConfigDict, extractor: Fields, name: str, keras: bool, has_fpn: bool, frozen: bool
) -> None:
    """The architecture. Unless `conv_hyperparams` override them, it has hyperparameters too."""
    model, hyperparams = config.model, extractor.conv_hyperparams
    overrides = extractor.override_base_feature_extractor_hyperparams or name == "inception_v2"
    if name.startswith("resnet"):
        if extractor.depth_multiplier != 1 or extractor.min_depth > 64:
            field = "min_depth" if extractor.depth_multiplier == 1 else "depth_multiplier"
            raise extractor.refuse(field, "A ResNet has its full width.")
        backbone = dict(layout="tensorflow", **layers.MEANLESS)
        drawn = layers.resnet_initializer(keras)
        norm, penalty = layers.RESNET_NORM, 2e-4 if keras else 1e-4
    elif name == "inception_v2":
        backbone = dict(width=extractor.depth_multiplier, min_channels=extractor.min_depth)
        backbone |= layers.CENTRED
    else:
        widths = _mobilenet_v1 if name == "mobilenet_v1" else _mobilenet_v2
        backbone = widths(extractor, keras, has_fpn and extractor.use_depthwise) | layers.CENTRED
        drawn = dict(name="normal", stddev=0.09, truncated=True)
        if extractor.depth_multiplier == 1 and backbone["widths"] in _USUAL_WIDTHS:
            del backbone["widths"]
        norm, penalty = layers.MOBILE_NORM, 4e-5
    model.backbone = dict(name=name, **backbone)
    if not overrides:
        model.backbone_style.update(norm, norm_scale=True, norm_stored=frozen)
        if (name, keras) == ("mobilenet_v2", False):
            layers.add_rule(config, "backbone/*/depthwise/*kernel", drawn)
        layers.add_rule(config, "backbone/*kernel", drawn, l2=penalty)
        return
    if not layers.norm_style(hyperparams, False):
        raise extractor.error("conv_hyperparams", "needs a batch_norm, to override the backbone's.")
    model.backbone.activation = layers.activation(hyperparams)
    if keras and name.startswith("resnet"):
        model.backbone.sum_activation = model.backbone.activation
    elif name.startswith("resnet"):  # slim's keeps its own batch norm even so.
        model.backbone_style.update(norm, norm_scale=True)
    layers.adopt(config, hyperparams, "backbone/*kernel")


def _read_pyramid(config: ConfigDict, extractor: Fields, keras: bool, separable: bool) -> Section:
    fpn = extractor.fpn
    if not 2 <= fpn.min_level <= 5:
        raise fpn.refuse("min_level", "Give 2 to 5.")
    if not 5 <= fpn.max_level <= 12:
        raise fpn.refuse("max_level", "Give 5 to 12.")
    config.model.features = tuple(f"c{level}" for level in range(fpn.min_level, 6))
    if keras and separable:  # Keras leaves out the pointwise halves.
        if fpn.min_level < 5:
            layers.add_rule(config, "neck/smooth*/conv/kernel", layers.GLOROT)
        if fpn.max_level > 5:
            layers.add_rule(config, "neck/extra*/conv/kernel", layers.GLOROT)
    channels = _scaled(extractor, fpn.additional_layer_depth)
    if keras and config.model.backbone.name.startswith("resnet"):
        fpn.ignore("in TF2 a ResNet's pyramid always has 256 channels", "additional_layer_depth")
        channels = 256
    layers.adopt(config, extractor.conv_hyperparams, "neck/*kernel")
    return dict(
        name="fpn_lite", channels=channels, extra_levels=fpn.max_level - 5, adds_finished=keras
    )


def _read_extra_layers(
    config: ConfigDict, extractor: Fields, keras: bool, separable: bool
) -> Section:
    if not 2 <= extractor.num_layers <= 6:
        raise extractor.refuse("num_layers", "Give 2 to 6.")
    config.model.features = _TAPPED[config.model.backbone.name], "c5"
    usual = _EXTRA_WIDTHS[: extractor.num_layers - 2]
    if usual and keras and separable:  # Keras leaves out the depthwise kernels.
        layers.add_rule(config, "neck/depthwise*kernel", layers.GLOROT)
    patterns = ["neck/*kernel"] if usual else []  # A pattern must match something.
    layers.adopt(config, extractor.conv_hyperparams, *patterns)
    return dict(
        name="extra_layers",
        widths=tuple(_scaled(extractor, width) for width in usual),
        reduced=tuple(_scaled(extractor, width // 2) for width in usual),
    )


def read_extractor(config: ConfigDict, extractor: Fields, frozen: bool) -> None:
    """`frozen` is `freeze_batchnorm`."""
    if not _TYPE.fullmatch(kind := extractor.type):
        raise extractor.refuse(
            "type",
            "An SSD takes ssd_mobilenet_v1, ssd_mobilenet_v2, either with _fpn, "
            "ssd_resnet50_v1_fpn (or 101, 152), all of them with _keras, and ssd_inception_v2.",
        )
    [name], has_fpn, keras = _BACKBONE.findall(kind), "_fpn" in kind, kind.endswith("_keras")
    model, hyperparams = config.model, extractor.conv_hyperparams
    config.init.system = "tf2" if keras else "tf1"
    norm, separable = layers.norm_style(hyperparams, frozen), False
    model.style, model.backbone_style = dict(padding="same", norm_stores_unbiased=True, **norm), {}
    if name.startswith("resnet"):
        extractor.ignore(
            "TensorFlow's ResNets do not use it", "use_depthwise", "use_explicit_padding"
        )
    else:
        separable = extractor.use_depthwise
        if extractor.use_explicit_padding:
            model.style.padding = "symmetric"
            model.backbone_style = dict(padding="same") if name == "inception_v2" else {}
    _read_backbone(config, extractor, name, keras, has_fpn, frozen)
    neck = (_read_pyramid if has_fpn else _read_extra_layers)(config, extractor, keras, separable)
    activation = layers.activation(hyperparams)
    model.neck = neck | dict(separable=separable, norm=bool(norm), activation=activation)
