"""A `.weights` file: a header, and then float32 arrays in layer order, with no names or sizes."""

import itertools
import logging
import math
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
from flax import traverse_util
from ml_collections import ConfigDict

from jaxdet.detectors.yolo import is_classifier
from jaxdet.detectors.yolo.network import Described, describe, scope
from jaxdet.detectors.yolo.scale import Fork
from jaxdet.errors import UserError
from jaxdet.interop import state_dicts
from jaxdet.interop.darknet.names import class_names
from jaxdet.interop.files import existing
from jaxdet.transfer import Weights

log = logging.getLogger(__name__)

TITLES = {"pjreddie": "pjreddie's Darknet", "alexeyab": "AlexeyAB's Darknet"}

_NORM = "params/norm/scale", "batch_stats/norm/mean", "batch_stats/norm/var"
_BIAS = "params/bias", "params/norm/bias"
# The file's order of a layer's arrays, and of its kernel's axes.
LAYOUTS = {
    "convolutional": ((*_BIAS, *_NORM, "params/kernel"), (3, 2, 0, 1)),
    "connected": ((*_BIAS, "params/kernel", *_NORM), (1, 0)),
    "local": ((*_BIAS, "params/kernel"), (0, 1, 5, 4, 2, 3)),
    "batchnorm": ((*_BIAS, *_NORM), ()),
}


def is_darknet(path: Path) -> bool:
    """Its files end in anything: `.weights`, `.backup`, `.conv.74`."""
    return path.suffix.lower() not in state_dicts.SUFFIXES


class Header(NamedTuple):
    major: int
    minor: int
    revision: int
    seen: int = 0  # Training images.

    @classmethod
    def of(cls, path: Path) -> "Header":
        with existing(path).open("rb") as file:
            start = file.read(20)
        version = struct.unpack_from("<3i", start.ljust(12))
        layout = cls(*version).layout
        if len(start) < layout.size or not all(0 <= number < 10_000 for number in version):
            raise UserError(
                f"{path} is not Darknet's weights: it starts with {start[:12]!r}, not with a "
                "version. If it was downloaded, it may be a web page or a Git LFS pointer."
            )
        return cls(*layout.unpack_from(start))

    @classmethod
    def fresh(cls, fork: str, seen: int) -> "Header":
        return cls(0, 2, 5 if fork == "alexeyab" else 0, seen)

    @property
    def layout(self) -> struct.Struct:
        is_long = 10 * self.major + self.minor >= 2 and max(self.major, self.minor) < 1000
        return struct.Struct("<3iQ" if is_long else "<3iI")

    @property
    def fork(self) -> Fork:
        return "alexeyab" if self[:3] >= (0, 2, 5) and self.layout.size == 20 else "pjreddie"


class Block(NamedTuple):
    layer: int
    name: str  # The variable's.
    shape: tuple[int, ...]  # Ours.
    axes: tuple[int, ...]  # Ours, in the file's order.


def variable(index: int, short: str) -> str:
    """`params/norm/bias` of layer 3 is `params/layers/003/norm/bias`."""
    return short.replace("/", f"/layers/{scope(index)}/", 1)


def blocks(model: ConfigDict, described: list[Described], header: Header) -> list[Block]:
    found = []
    for index, layer in enumerate(model.layers):
        shapes = described[index].arrays
        if shapes and layer["name"] not in LAYOUTS:
            raise UserError(f"Darknet's files have no place for the weights of {layer['name']}.")
        order, axes = LAYOUTS.get(layer["name"], ((), ()))
        if layer["name"] == "batchnorm" and model.fork == "pjreddie":
            order = _NORM
        if layer["name"] == "connected" and max(header.major, header.minor) > 1000:
            axes = (0, 1)  # Darknet transposes the matrices of files with such a version.
        for name in (variable(index, short) for short in order):
            if shape := shapes.get(name):
                found.append(Block(index, name, shape, axes if len(shape) > 1 else (0,)))
    return found


class _Plan(NamedTuple):
    """The file that a network with so many classes would have."""

    described: list[Described]
    blocks: list[Block]
    ends: dict[int, int]  # From a file's size to the number of the layers that it then holds.

    @classmethod
    def of(cls, config: ConfigDict, header: Header, classes: int) -> "_Plan":
        described = describe(config.model, config.data.size, classes)
        own, size = blocks(config.model, described, header), header.layout.size
        ends = {} if own else {size: 0}
        for layer, group in itertools.groupby(own, lambda block: block.layer):
            size += 4 * sum(math.prod(block.shape) for block in group)
            ends[size] = layer + 1
        return cls(described, own, ends)

    @property
    def size(self) -> int:
        """That of the whole file."""
        return max(self.ends)


def _classes_by_size(config: ConfigDict, header: Header, size: int) -> int:
    """Those with which the network fills the file exactly, or 0. Its size is linear in them."""
    if is_classifier(config.model):
        return math.prod(_Plan.of(config, header, 1).described[-1].output)
    if nodes := max(len(layer.get("tree", ())) for layer in config.model.layers):
        return nodes
    try:
        one, two = (_Plan.of(config, header, classes).size for classes in (1, 2))
    except UserError:  # Its heads do not follow the data.
        return 0
    more, rest = divmod(size - one, two - one)
    return 0 if rest or more < 0 else 1 + more


def read_weights(path: Path, config: ConfigDict, whole: bool) -> tuple[Weights, Header]:
    """Unless it must be `whole`, the file may end after any layer."""
    header, size = Header.of(path), path.stat().st_size
    classes = config.init.classes or _classes_by_size(config, header, size)
    plan = _Plan.of(config, header, classes or len(config.data.class_names) or 1)
    if size != plan.size and (whole or size not in plan.ends):
        raise _misfit(path, config, header, plan)
    if (header.fork, config.model.fork) == ("alexeyab", "pjreddie"):
        log.warning("%s is from AlexeyAB's Darknet, but the config follows pjreddie's.", path)

    held = plan.ends[size]
    arrays = _read_arrays(path, header, plan, held)
    if size != plan.size:
        first = next(block.layer for block in plan.blocks if block.layer >= held)
        last = plan.blocks[-1].layer
        log.info(
            "%s holds layers 0 to %d. Layers %d to %d start fresh.", path, held - 1, first, last
        )
    has_head = any(0 in (x.get("filters"), x.get("output")) for x in config.model.layers[:held])
    names = class_names(config, classes) if whole or (has_head and classes) else ()
    variables = {"params": {}} | traverse_util.unflatten_dict(arrays, sep="/")
    return Weights(str(path), variables, names), header


def _read_arrays(path: Path, header: Header, plan: _Plan, layers: int) -> dict[str, np.ndarray]:
    """Those of the first so many layers."""
    values, arrays = np.fromfile(path, "<f4", offset=header.layout.size), {}
    for block in (block for block in plan.blocks if block.layer < layers):
        flat, values = np.split(values, [math.prod(block.shape)])
        if not np.isfinite(flat).all() or (block.name.endswith("/var") and flat.min() < 0):
            raise UserError(
                f"{path}: layer {block.layer} has values that no training leaves. The weights have "
                "diverged, or belong to another cfg."
            )
        stored = flat.reshape([block.shape[axis] for axis in block.axes])
        arrays[block.name] = stored.transpose(np.argsort(block.axes))
    for layer in plan.described[:layers]:  # The one array that a file may lack is a bias of zeros.
        for name in layer.arrays.keys() - arrays.keys():
            arrays[name] = np.zeros(layer.arrays[name], "f4")
    return arrays


def _misfit(path: Path, config: ConfigDict, header: Header, plan: _Plan) -> UserError:
    size = path.stat().st_size
    fault = f"{path} has {size:,} bytes, but this config's weights take {plan.size:,}."
    if size in plan.ends:
        return UserError(
            f"{fault}\nIt ends after layer {plan.ends[size] - 1}, so it is a backbone. Train from "
            "it with --config.init.checkpoint."
        )
    if (classes := _classes_by_size(config, header, size)) not in (0, config.init.classes):
        return UserError(
            f"{fault}\nIt would fit with {classes} classes. If it has those, add "
            f"--config.init.classes={classes}."
        )
    return UserError(f"{fault}\nIt belongs to another cfg, or its download was cut short.")


def as_bytes(header: Header, own: list[Block], arrays: dict[str, np.ndarray]) -> bytes:
    seen = header.seen % 256 ** (header.layout.size - 12)
    values = (np.asarray(arrays[block.name], "<f4").transpose(block.axes) for block in own)
    return b"".join([header.layout.pack(*header[:3], seen), *(x.tobytes() for x in values)])
