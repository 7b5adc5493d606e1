"""The message `ssd`, as the fields of jaxdet's SSD."""

from ml_collections import ConfigDict

from jaxdet.interop.tfod import layers
from jaxdet.interop.tfod.extractors import read_extractor
from jaxdet.interop.tfod.layers import Section
from jaxdet.interop.tfod.pipeline import Fields

_NO_LAYERS = "the head has no layer that it could apply to"


def _shared_head(config: ConfigDict, head: Fields, keras: bool) -> Section:
    depth, separable = head.num_layers_before_predictor, head.use_depthwise
    switches = "apply_conv_hyperparams_pointwise", "apply_conv_hyperparams_to_heads"
    if keras and separable:
        if not head.apply_conv_hyperparams_pointwise and depth > 0:
            layers.add_rule(config, "head/*tower*/kernel", layers.GLOROT)
        if not head.apply_conv_hyperparams_to_heads:
            layers.add_rule(config, "head/box/*kernel", layers.GLOROT)
            layers.add_rule(config, "head/class/*kernel", layers.GLOROT)
    else:
        head.ignore("only the separable layers of Keras heed it", *switches)
    if not keras:
        head.conv_hyperparams.ignore("TF1's towers always use ReLU6", "activation")
    return dict(
        name="shared",
        channels=head.depth or int(not depth),
        depth=depth,
        tower_kernel_size=head.kernel_size,
        one_tower=head.share_prediction_tower,
        separable=separable,
        activation=layers.activation(head.conv_hyperparams) if keras else "relu6",
    )


def _own_heads(config: ConfigDict, head: Fields, keras: bool) -> Section:
    if head.num_layers_before_predictor and max(head.min_depth, head.max_depth):
        raise head.refuse("num_layers_before_predictor", "Give 0, or the weight-shared predictor.")
    head.ignore(_NO_LAYERS, "min_depth", "max_depth", "num_layers_before_predictor")
    if not head.use_depthwise:
        head.conv_hyperparams.ignore(_NO_LAYERS, "activation", "batch_norm", "sync_batch_norm")
        return dict(name="plain")
    if keras:  # It leaves out the depthwise kernels.
        layers.add_rule(config, "head/*_depthwise/*kernel", layers.GLOROT)
    return dict(name="separable", activation=layers.activation(head.conv_hyperparams))


def _read_head(config: ConfigDict, predictor: Fields, frozen: bool) -> None:
    kinds = {
        "convolutional_box_predictor": _own_heads,
        "weight_shared_convolutional_box_predictor": _shared_head,
    }
    kind, head = predictor.choice(*kinds)
    settings = kinds[kind](config, head, config.init.system == "tf2")
    if settings["name"] != "plain":
        norm, others = layers.norm_style(head.conv_hyperparams, frozen), config.model.style
        config.model.head_style = {key: x for key, x in norm.items() if x != others.get(key)}
        settings["norm"] = bool(norm)
    config.model.head = settings | dict(kernel_size=head.kernel_size, dropout=layers.dropout(head))
    layers.adopt(config, head.conv_hyperparams, "head/*kernel")
    biases = "head/class/bias" if settings["name"] == "shared" else "head/class?/bias"
    config.init.rules += (dict(name="constant", of=biases, value=head.class_prediction_bias_init),)


def _pairs(anchors: Fields, name: str) -> tuple[tuple[int, int], ...]:
    heights, widths = getattr(anchors, f"height_{name}"), getattr(anchors, f"width_{name}")
    if len(heights) != len(widths):
        raise anchors.error(f"height_{name}", f"needs as many numbers as width_{name}.")
    return tuple(zip(heights, widths, strict=True))


def _anchors(config: ConfigDict, generator: Fields) -> Section:
    kind, anchors = generator.choice("ssd_anchor_generator", "multiscale_anchor_generator")
    model, neck = config.model, config.model.neck
    is_pyramid = neck.name == "fpn_lite"
    maps = len(model.features) + (neck.extra_levels if is_pyramid else len(neck.widths))
    if not anchors.aspect_ratios:
        raise anchors.error("aspect_ratios", "needs one or more numbers.")
    if kind == "multiscale_anchor_generator":
        first = int(model.features[0][1])
        for name, level in ("min_level", first), ("max_level", first + maps - 1):
            if getattr(anchors, name) != level:
                raise anchors.refuse(name, f"The feature extractor's is {level}.")
        return dict(
            name="multiscale",
            scale=anchors.anchor_scale,
            scales_per_octave=anchors.scales_per_octave,
            aspect_ratios=anchors.aspect_ratios,
            center_uneven=config.data.resize == "shorter_side" and config.data.buckets > 0,
        )
    if anchors.num_layers != maps:
        raise anchors.refuse("num_layers", f"The feature extractor has {maps} maps.")
    if anchors.scales:
        anchors.ignore("scales takes its place", "min_scale", "max_scale")
    return dict(
        name="ssd",
        min_scale=anchors.min_scale,
        max_scale=anchors.max_scale,
        scales=anchors.scales,
        aspect_ratios=anchors.aspect_ratios,
        between_ratio=max(anchors.interpolated_scale_aspect_ratio, 0),
        reduce_lowest=anchors.reduce_boxes_in_lowest_layer,
        base_size=(anchors.base_anchor_height, anchors.base_anchor_width),
        steps=_pairs(anchors, "stride"),
        offsets=_pairs(anchors, "offset"),
    )


def _matcher(section: Fields) -> Section:
    kind, matcher = section.choice("argmax_matcher", "bipartite_matcher")
    if kind == "bipartite_matcher":
        return dict(name="bipartite")
    if matcher.ignore_thresholds:
        matcher.ignore("ignore_thresholds is on", "matched_threshold", "unmatched_threshold")
    elif matcher.unmatched_threshold > matcher.matched_threshold:
        raise matcher.error("unmatched_threshold", "is above matched_threshold.")
    return dict(
        name="argmax",
        positive=0.0 if matcher.ignore_thresholds else matcher.matched_threshold,
        negative=0.0 if matcher.ignore_thresholds else matcher.unmatched_threshold,
        ignore_between=matcher.negatives_lower_than_unmatched,
        force=matcher.force_match_for_each_row,
    )


def _read_loss(model: ConfigDict, ssd: Fields) -> None:
    loss, kinds = ssd.loss, ("weighted_smooth_l1", "weighted_l2", "l1_localization_loss")
    kind, box_loss = loss.localization_loss.choice(*kinds)
    model.box_weight = loss.localization_weight
    if kind == "weighted_smooth_l1":  # Huber's loss is ours times its delta.
        model.box_loss = dict(name="smooth_l1", beta=box_loss.delta)
        model.box_weight *= box_loss.delta
    else:
        model.box_loss = "l2" if kind == "weighted_l2" else dict(name="smooth_l1", beta=0.0)
    model.class_loss = layers.class_loss(loss.classification_loss)
    model.class_weight = loss.classification_weight
    model.negative_weight = ssd.negative_class_weight
    model.mining = layers.mining(loss, by_ratio=True)
    if ssd.normalize_loc_loss_by_codesize:
        if model.mining.get("by") == "both":
            raise ssd.refuse("normalize_loc_loss_by_codesize", "The miner ranks by both losses.")
        model.box_weight /= 4
    model.normalize = "batch" if ssd.normalize_loss_by_num_matches else "none"
    model.background = "zero" if ssd.encode_background_as_zeros else "one"
    model.background = model.background if ssd.add_background_class else "none"
    if model.class_loss.name == "softmax" and model.background != "one":
        field = "encode_background_as_zeros" if ssd.add_background_class else "add_background_class"
        raise ssd.refuse(field, "A softmax needs the background as a class.")


def read_ssd(config: ConfigDict, ssd: Fields) -> None:
    model, extractor = config.model, ssd.feature_extractor
    read_extractor(config, extractor, ssd.freeze_batchnorm)
    layers.read_resizer(config, ssd.image_resizer, pads_pixels=False)
    if config.data.resize == "stretch":
        sides = config.data.size
    else:  # Buckets are multiples of 32. Without them, the canvas is a square of the longer side.
        sides = (32,) if config.data.buckets else config.data.size[1:]
    if any(side % max(extractor.pad_to_multiple, 1) for side in sides):
        raise extractor.refuse("pad_to_multiple", "Resize to a multiple of it.")
    _read_head(config, ssd.box_predictor, ssd.freeze_batchnorm)
    model.anchors = _anchors(config, ssd.anchor_generator)
    _, coder = ssd.box_coder.choice("faster_rcnn_box_coder")
    model.box_scales = coder.x_scale, coder.y_scale, coder.width_scale, coder.height_scale
    ssd.similarity_calculator.choice("iou_similarity")
    model.matcher = _matcher(ssd.matcher)
    _read_loss(model, ssd)
    layers.read_post_processing(model, ssd.post_processing)
