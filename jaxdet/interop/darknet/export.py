"""A YOLO model as Darknet's files: its weights, its cfg and its class names."""

import copy
import logging
from collections.abc import Iterable

import jax
import numpy as np
from flax import traverse_util
from ml_collections import ConfigDict

from jaxdet.detectors.yolo.folding import folded
from jaxdet.detectors.yolo.network import LAYERS, describe
from jaxdet.errors import UserError
from jaxdet.inference import Model
from jaxdet.interop.darknet import weights
from jaxdet.interop.darknet.cfg_writing import cfg_lines
from jaxdet.interop.darknet.weights import Header, variable
from jaxdet.structs import Tensor

log = logging.getLogger(__name__)

Arrays = dict[str, Tensor]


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
    variables = model.variables
    if fold_norm:
        variables = folded(config.model, variables)
        for layer in config.model.layers:
            if "batch_normalize" in layer:
                layer["batch_normalize"] = False
    arrays = traverse_util.flatten_dict(jax.device_get(variables), sep="/")
    _follow_fork(config, arrays)

    header = _header(config, model.step)
    if cut or clear_counter:
        header = header._replace(seen=0)
    described = describe(config.model, config.data.size, len(names))
    blocks = weights.blocks(config.model, described, header)
    if cut:
        kept = [block for block in blocks if block.layer < cut]
        return {".weights": weights.as_bytes(header, kept, arrays)}
    files = {
        ".weights": weights.as_bytes(header, blocks, arrays),
        ".cfg": _text(cfg_lines(config, described, stem)),
        ".names": _text(" ".join(name.split()) for name in names),
    }
    for layer in config.model.layers:
        if tree := layer.get("tree"):
            files[".tree"] = _text(f"n{node} {parent}" for node, parent in enumerate(tree))
            if layer["map"]:
                files[".map"] = _text(layer["map"])
    return files


def _header(config: ConfigDict, step: int) -> Header:
    """Weights that were only read keep their own."""
    if config.model.header and not step:
        return Header(*config.model.header)
    return Header.fresh(config.model.fork, config.train.seen + step * config.train.batch_size)


def _text(lines: Iterable[object]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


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
