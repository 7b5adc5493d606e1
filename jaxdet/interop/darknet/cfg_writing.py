"""A YOLO config as the text of a cfg: the reverse of `cfg.py`."""

from collections.abc import Iterable, Mapping
from typing import Any

from ml_collections import ConfigDict

from jaxdet.config import PolicySettings
from jaxdet.detectors.yolo.network import HEADS, Described
from jaxdet.interop.darknet.layers import RENAMED, WIDTHS, defaults_of
from jaxdet.nets.freezing import matches

# Written even at Darknet's default, since other readers have other defaults.
_ALWAYS = ("filters", "size", "stride", "activation", "layers", "source", "anchors", "side", "num")


def _section(name: str, keys: Mapping[str, Any]) -> list[str]:
    def text(value: Any) -> str:
        if isinstance(value, tuple):
            return (", " if isinstance(value[0], tuple) else ",").join(map(text, value))
        return str(int(value) if isinstance(value, bool) else value)

    return [f"[{name}]", *(f"{key}={text(value)}" for key, value in keys.items()), ""]


def cfg_lines(config: ConfigDict, described: list[Described], stem: str) -> Iterable[str]:
    """`stem` starts the names of the files that it refers to."""
    model, (height, width) = config.model, config.data.size
    of_net, of_heads = _augmentation_keys(config)
    net = dict(width=width, height=height, channels=model.channels)
    net |= _optimizer_keys(config) | of_net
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


def _optimizer_keys(config: ConfigDict) -> dict[str, Any]:
    """Those of `[net]`, as far as the config trains as Darknet does."""
    train, optimizer, policy = config.train, config.optimizer, config.optimizer.policy
    batch = max(train.batch_size // train.gpus, 1)
    keys = dict(batch=batch, subdivisions=train.accumulate)
    if optimizer.name == "sgd":
        keys.update(momentum=optimizer.momentum)
    elif optimizer.name == "adam":
        keys.update(adam=1, B1=optimizer.momentum, B2=optimizer.square_decay)
        keys.update(eps=optimizer.epsilon * batch)
    if optimizer.name in ("sgd", "adam"):
        keys["decay"] = optimizer.weight_decay
        keys["learning_rate"] = optimizer.learning_rate / train.gpus
    keys["max_batches"] = train.steps * train.gpus + train.seen // batch
    if optimizer.schedule == "darknet":
        usual = PolicySettings().model_dump()
        keys["policy"] = policy.kind
        keys |= {k: x for k, x in policy.items() if x != usual[k] and k not in ("kind", "floor")}
        if policy.floor:
            keys["learning_rate_min"] = policy.floor * optimizer.learning_rate / train.gpus
    return keys


def _augmentation_keys(config: ConfigDict) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of `[net]`, and those of each head."""
    augment = {part["name"]: part for part in config.data.augment}
    net = {key: x for key, x in augment.get("distort", {}).items() if key != "name"}
    net |= {name: 1 for name in ("mosaic", "mixup") if name in augment}
    if "rotate" in augment:
        net["angle"] = augment["rotate"]["degrees"]
    if "flip" not in augment and config.model.fork == "alexeyab":
        net["flip"] = 0

    jitter = augment.get("jitter") or augment.get("jitter_borders") or {}
    heads = dict(jitter=jitter.get("amount", 0.2))
    if jitter.get("resize", 1) != 1:
        heads["resize"] = jitter["resize"]
    multiscale = config.data.multiscale
    widest = round(max((max(factor, 1 / factor) for factor in multiscale.factors), default=0), 6)
    is_usual = multiscale.sides or widest == 1.4
    return net, heads | dict(random=1 if is_usual else widest * (widest > 1))
