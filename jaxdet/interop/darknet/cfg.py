"""A cfg as a config, by the rules of the fork that its files come from."""

import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import cast, get_args

import jax
from ml_collections import ConfigDict

from jaxdet.config import complete, default_config
from jaxdet.config_files import Overrides, override
from jaxdet.detectors.yolo.network import LayerError, describe
from jaxdet.detectors.yolo.scale import Fork
from jaxdet.errors import UserError, suggest
from jaxdet.interop.darknet import layers, names, training
from jaxdet.interop.darknet.sections import Section, read_sections
from jaxdet.interop.darknet.weights import TITLES, Header, is_darknet

log = logging.getLogger(__name__)

# What only AlexeyAB's fork reads: keys of any section, keys of one, and values.
_ITS_KEYS = {
    *("mosaic", "letter_box", "mixup", "cutmix", "blur", "flip", "bin_output", "group_id"),
    *("scale_x_y", "iou_loss", "iou_normalizer", "cls_normalizer", "obj_normalizer", "iou_thresh"),
    *("max_delta", "nms_kind", "beta_nms", "resize", "[route] groups"),
    *("activation=mish", "activation=swish", "activation=relu6", "policy=sgdr"),
}
# From a field of a config to the key that sets it, where the two differ.
_KEYS = dict(kind="policy", amount="jitter", weight_decay="decay", square_decay="B2", epsilon="eps")


def _choose_fork(
    sections: Sequence[Section], variant: str, weights: Path | None
) -> tuple[Fork, str]:
    """And the reason."""
    if variant in get_args(Fork):
        return cast(Fork, variant), "as the flags or the workdir say"
    if variant:
        hint = suggest(variant, get_args(Fork))
        raise UserError(f"{sections[0].path}: there is no fork '{variant}'. {hint}")
    for section in sections:
        for key, (text, line) in section.entries.items():
            if signs := _ITS_KEYS & {key, f"[{section.name}] {key}", f"{key}={text}"}:
                return "alexeyab", f"for {min(signs)} at line {line}"
    if weights and is_darknet(weights) and weights.is_file():
        return Header.of(weights).fork, f"by the version in {weights.name}"
    return "pjreddie", "as it has no key of AlexeyAB's"


def read_config(path: Path, variant: str, overrides: Overrides, weights: Path | None) -> ConfigDict:
    """`variant` names the fork. Without one, the cfg or the `weights` that go with it tell."""
    net, sections = read_sections(path)
    fork, reason = _choose_fork([net, *sections], variant, weights)
    if sections[-1].name == "cost" and len(sections) > 1:  # An old classifier's loss.
        sections.pop()

    config = default_config()
    config.model.update(name="yolo", fork=fork)
    config.model.layers = tuple(layers.read_layer(section, fork) for section in sections)
    config.init.classes = layers.stated_classes(sections, config.model.layers)
    _read_input(config, net)
    _read_inference(config, net, sections)
    # These two overrides change how the cfg is read, so they are needed before the others.
    given = {key: overrides[key] for key in ("train.gpus", "init.classes") if key in overrides}
    early = override({"train": {"gpus": jax.device_count()}}, given)
    training.read_training(config, net, sections, early.train.gpus)
    layers.check_unread(sections)
    try:
        config = complete(config)
        last = describe(config.model, config.data.size, config.init.classes)[-1]
    except UserError as error:
        raise _at_its_line(error, net, sections) from error
    config.init.classes = early.init.classes or config.init.classes or math.prod(last.output)
    config = override(config, overrides)
    config.init.names = config.init.names or names.beside(path, config)
    _tell(path, config, reason)
    return config


def _at_its_line(error: UserError, net: Section, sections: Sequence[Section]) -> UserError:
    """A fault of the config, as one of the layer or the key that it comes from."""
    if isinstance(error, LayerError):
        section = sections[error.index]
        return section.fault("", f"[{section.name}]: {error.cause}")
    field = re.split("[ :]", str(error))[0].rpartition(".")[2]  # The message starts with its path.
    key = _KEYS.get(field, field)
    section = next((s for s in (net, *sections[::-1]) if key in s.entries), net)
    return section.fault(key, f"{key}: {error}")


def _read_input(config: ConfigDict, net: Section) -> None:
    shape = [net.number(key, 0) for key in ("height", "width", "channels")]
    if not any(shape):
        shape = [1, 1, net.number("inputs", 0)]
    if min(shape) < 1:
        raise net.fault("", "[net] needs its width=, height= and channels=.")
    config.data.update(size=tuple(shape[:2]), resample="darknet")
    config.model.channels = shape[2]


def _read_inference(config: ConfigDict, net: Section, sections: Sequence[Section]) -> None:
    """What each fork's own programs do, unless they are told otherwise."""
    model, last = config.model, sections[-1]
    letter_box, kinds = net.number("letter_box", 0), {section.name for section in sections}
    model.style = dict(norm_momentum=0.99, norm_unbiased=True)
    config.data.boxless_labels = any(layer.get("tree") for layer in model.layers)
    if model.fork == "pjreddie":
        model.style.norm_outer_epsilon = 1e-6
        config.data.resize, config.eval.threshold = "letterbox", 0.5
    else:
        config.data.resize, config.eval.threshold = "letterbox" if letter_box else "stretch", 0.25
    if "detection" in kinds:
        config.data.resize, config.eval.threshold = "stretch", 0.2
        model.nms = dict(iou_threshold=0.4, score_threshold=0.005)
    if last.name == "softmax":
        config.data.resize = "crop" if model.fork == "alexeyab" else "letterbox"
        config.eval.threshold = 0.0
    for section in (section for section in sections if section.name == "yolo"):
        kind, beta = section.text("nms_kind", "default"), section.number("beta_nms", 0.6)
        if kind not in (powers := dict(default=0.0, greedynms=0.6, diounms=beta)):
            raise section.fault("nms_kind", f"nms_kind is unknown. {suggest(kind, powers)}")
        model.distance_power = powers[kind] if model.fork == "alexeyab" else 0.0


def _tell(path: Path, config: ConfigDict, reason: str) -> None:
    model, style = config.model, config.model.style
    norm = f"sqrt(variance + {style.norm_epsilon:g})"
    if style.norm_outer_epsilon:
        norm = f"sqrt(variance) + {style.norm_outer_epsilon:g}"
    nms = f"IoU less distance^{model.distance_power:g}" if model.distance_power else "IoU"
    other = next(fork for fork in TITLES if fork != model.fork)
    log.info(
        f"Reading {path.name} as {TITLES[model.fork]} does, {reason}: {config.data.resize}; batch "
        f"norm by {norm}; NMS by {nms}. For the other fork, give {path.name}:{other}."
    )
