"""A YOLO model as Darknet's files: its weights, its cfg and its class names."""

import copy
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from ml_collections import ConfigDict

from jaxdet.config import PolicySettings
from jaxdet.detectors.yolo.folding import folded
from jaxdet.detectors.yolo.network import HEADS, LAYERS, Described, describe
from jaxdet.errors import UserError
from jaxdet.inference import Model
from jaxdet.interop.darknet import weights
from jaxdet.interop.darknet.layers import RENAMED, WIDTHS, defaults_of
from jaxdet.interop.darknet.weights import Header, variable
from jaxdet.nets.freezing import matches
from jaxdet.structs import Tensor

log = logging.getLogger(__name__)

Arrays = dict[str, Tensor]

# Written even at Darknet's default, since other readers have other defaults.
_ALWAYS = ("filters", "size", "stride", "activation", "layers", "source", "anchors", "side", "num")


def darknet_files(
    model: Model, stem: str, *, cut: int = 0, fold_norm: bool = False, clear_counter: bool = False
) -> dict[str, bytes]:
    """By their suffixes. Of a network that is `cut` before a layer, only the weights."""
    config, names = copy.deepcopy(model.config), model.config.data.class_names
    if config.model.name != "yolo":
        raise UserError(f"Only a YOLO model has Darknet's form, and this is {config.model.name}.")
    if own := {layer["name"] for layer in config.model.layers} - LAYERS.choices.keys():
        raise UserError(f"Darknet has no layer {min(own)}.")
    if cut > len(config.model.layers):
        raise UserError(f"--cut is {cut}, but there are only {len(config.model.layers)} layers.")
    variables = folded(config.model, model.variables) if fold_norm else model.variables
    arrays = traverse_util.flatten_dict(jax.device_get(variables), sep="/")
    for layer in config.model.layers if fold_norm else ():
        layer.update({"batch_normalize": False} if "batch_normalize" in layer else {})
    _follow_fork(config, arrays)

    header = Header.fresh(
        config.model.fork, config.train.seen + model.step * config.train.batch_size
    )
    if config.model.header and not model.step:
        header = Header(*config.model.header)
    header = header._replace(seen=0) if cut or clear_counter else header
    described = describe(config.model, config.data.size, len(names))
    blocks = [
        b for b in weights.blocks(config.model, described, header) if not cut or b.layer < cut
    ]
    files = {".weights": weights.as_bytes(header, blocks, arrays)}
    if cut:
        return files
    texts = {".cfg": _cfg(config, described, stem), ".names": (" ".join(n.split()) for n in names)}
    for layer in (layer for layer in config.model.layers if layer.get("tree")):
        texts[".tree"] = (f"n{node} {parent}" for node, parent in enumerate(layer["tree"]))
        texts |= {".map": map(str, layer["map"])} if layer["map"] else {}
    return files | {end: "".join(f"{line}\n" for line in x).encode() for end, x in texts.items()}


def _follow_fork(config: ConfigDict, arrays: Arrays) -> None:
    """Make up for what a cfg cannot say or, failing that, tell of it."""
    model, style = config.model, config.model.style
    if not style.norm_outer_epsilon and style.norm_epsilon != 1e-5:
        for name in (name for name in arrays if name.endswith("/var")):
            arrays[name] = np.maximum(arrays[name] + (style.norm_epsilon - 1e-5), 0)
    kinds = [layer["name"] for layer in model.layers]
    for index in (i for i, kind in enumerate(kinds) if kind == "batchnorm"):
        if model.fork == "pjreddie" and arrays[variable(index, "params/norm/bias")].any():
            raise UserError(
                f"pjreddie's files have no place for the bias of layer {index}. "
                "Add --config.model.fork=alexeyab."
            )
    rules = ("stretch", "letterbox", "crop") if model.fork == "alexeyab" else ("letterbox",)
    if config.data.resize not in (("stretch",) if "detection" in kinds else rules):
        log.warning(
            "This model resizes by %s, which %s does not, so its detections will differ there.",
            config.data.resize, weights.TITLES[model.fork],
        )  # fmt: skip


def _section(name: str, keys: Mapping[str, Any]) -> list[str]:
    def text(value: Any) -> str:
        if isinstance(value, tuple):
            return (", " if isinstance(value[0], tuple) else ",").join(map(text, value))
        return str(int(value) if isinstance(value, bool) else value)

    return [f"[{name}]", *(f"{key}={text(value)}" for key, value in keys.items()), ""]


def _cfg(config: ConfigDict, described: list[Described], stem: str) -> Iterable[str]:
    model, (height, width) = config.model, config.data.size
    net, of_heads = _training_keys(config)
    net = dict(width=width, height=height, channels=model.channels) | net
    if model.fork == "alexeyab":
        net["letter_box"] = config.data.resize == "letterbox"  # This key also marks the fork.
    yield from _section("net", net)
    for index, (layer, shapes) in enumerate(zip(model.layers, described, strict=True)):
        name, defaults = layer["name"], defaults_of(layer["name"])
        keys = {key: x for key, x in layer.items() if x != defaults[key] or key in _ALWAYS}
        if name in WIDTHS:
            keys[WIDTHS[name]] = shapes.output[-1]
        if name == "maxpool":
            keys["size"] = layer["size"] or layer["stride"]
        if name in HEADS:
            keys |= of_heads | _head_keys(config, layer, stem)
        keys = {RENAMED.get(k, k): x for k, x in keys.items() if k not in ("rule", "hier_thresh")}
        yield from _section(name, keys | _rate_keys(config, index, shapes))


def _head_keys(config: ConfigDict, layer: Mapping[str, Any], stem: str) -> dict[str, Any]:
    keys: dict[str, Any] = dict(classes=len(layer.get("tree") or config.data.class_names))
    keys |= {key: f"{stem}.{key}" for key in ("tree", "map") if layer.get(key)}
    if layer["name"] == "detection":
        return keys | dict(coords=4, random=layer["random"])
    keys["num"] = len(layer["anchors"])
    if layer["name"] == "region":
        return keys | dict(coords=4)
    keys["mask"] = layer["mask"] or tuple(range(keys["num"]))
    if config.model.fork == "alexeyab":
        keys["iou_normalizer"] = layer["iou_normalizer"]
        if power := config.model.distance_power:
            keys |= dict(nms_kind="greedynms" if power == 0.6 else "diounms", beta_nms=power)
    return keys


def _rate_keys(config: ConfigDict, index: int, layer: Described) -> dict[str, Any]:
    """How fast a layer learns. Its kernel's rate stands for all its arrays, and is 0 if frozen."""
    if index + 1 == config.model.held[0] and config.model.held[1] > 1:
        return dict(stopbackward=config.model.held[1] * config.train.gpus)
    paths = [tuple(name.split("/")[1:]) for name in layer.arrays if name.endswith("kernel")]
    rules = [*((pattern, 0) for pattern in config.train.freeze), *config.optimizer.multipliers]
    factor = next((x for pattern, x in rules for path in paths if matches(pattern, path)), 1)
    return {} if factor == 1 else dict(learning_rate=factor)


def _training_keys(config: ConfigDict) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of `[net]`, and of the heads, as far as the config trains as Darknet does."""
    train, optimizer, policy = config.train, config.optimizer, config.optimizer.policy
    net = dict(batch=max(train.batch_size // train.gpus, 1), subdivisions=train.accumulate)
    if optimizer.name == "sgd":
        net |= dict(momentum=optimizer.momentum, decay=optimizer.weight_decay)
    elif optimizer.name == "adam":
        net |= dict(adam=1, B1=optimizer.momentum, B2=optimizer.square_decay)
        net |= dict(eps=optimizer.epsilon * net["batch"], decay=optimizer.weight_decay)
    if optimizer.name in ("sgd", "adam"):
        net["learning_rate"] = optimizer.learning_rate / train.gpus
    net["max_batches"] = train.steps * train.gpus + train.seen // net["batch"]
    if optimizer.schedule == "darknet":
        usual = PolicySettings().model_dump()
        net |= dict(policy=policy.kind)
        net |= {k: x for k, x in policy.items() if x != usual[k] and k not in ("kind", "floor")}
        if policy.floor:
            net["learning_rate_min"] = policy.floor * optimizer.learning_rate / train.gpus
    augment = {part["name"]: part for part in config.data.augment}
    net |= {key: x for key, x in augment.get("distort", {}).items() if key != "name"}
    net |= {name: 1 for name in ("mosaic", "mixup") if name in augment}
    net |= dict(angle=augment["rotate"]["degrees"]) if "rotate" in augment else {}
    net |= dict(flip=0) if "flip" not in augment and config.model.fork == "alexeyab" else {}
    jitter = augment.get("jitter") or augment.get("jitter_borders") or {}
    heads = dict(jitter=jitter.get("amount", 0.2))
    heads |= dict(resize=jitter["resize"]) if jitter.get("resize", 1) != 1 else {}
    multiscale = config.data.multiscale
    widest = max((max(factor, 1 / factor) for factor in multiscale.factors), default=0)
    is_usual = multiscale.sides or round(widest, 6) == 1.4
    return net, heads | dict(random=1 if is_usual else round(widest, 6) * (widest > 1))
