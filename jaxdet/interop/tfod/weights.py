"""A TensorFlow checkpoint's variables, as those of the model that its config describes."""

import logging
import re
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
from flax import traverse_util
from ml_collections import ConfigDict

from jaxdet import detectors
from jaxdet.config import uses_average
from jaxdet.data.dataset import Oddities
from jaxdet.data.files import read_lines
from jaxdet.data.formats.label_map import read_label_map
from jaxdet.data.options import ReadOptions
from jaxdet.errors import UserError, first_few
from jaxdet.interop.class_names import class_columns, distinct, unnamed
from jaxdet.interop.files import existing
from jaxdet.interop.tfod.checkpoint import AVERAGE, Checkpoint
from jaxdet.interop.tfod.names import foreign_names
from jaxdet.nets.quantization import is_range
from jaxdet.tracing import abstract_variables
from jaxdet.transfer import Weights

log = logging.getLogger(__name__)

_ADVICE = "Give the pipeline.config that the checkpoint was trained with."
_KERNEL = re.compile(r".*[/_](weights|kernel)")
# TF1 builds a whole ResNet for the first stage, and a mask head can be switched off.
_UNUSED = re.compile(
    r"FirstStageFeatureExtractor/.*/block4/|StageBoxPredictor/Conv(_\d+)?/|MaskPre"
)


def _stored_names(wanted: Collection[str], stored: Collection[str], keras: bool) -> dict[str, str]:
    """A Keras name may start with any scope. TF1's classifiers have none of the detector's."""
    if keras:
        ends = {n.split("/", i)[-1]: n for n in stored for i in range(n.count("/"))}
        return {name: ends[name] for name in wanted if name in ends}
    scope = re.compile(r"^\w*FeatureExtractor/")
    bare = {scope.sub("", name): name for name in stored}
    found = {n: n if n in stored else bare.get(scope.sub("", n)) for n in wanted}
    return {name: own for name, own in found.items() if own}


def _converted(path: tuple[str, ...], name: str, x: np.ndarray) -> np.ndarray:
    if "/depthwise_" in name and x.ndim == 4:
        return x.reshape(*x.shape[:2], 1, -1)
    if not re.fullmatch(r"box\d*", path[1]) or not x.ndim or x.shape[-1] % 4:
        return x
    codes = x.reshape(*x.shape[:-1], -1, 4)[..., [1, 0, 3, 2]]  # From y before x.
    by_class = re.search(r"_dense/|SecondStage", name)  # There, the class is our fastest index.
    return (codes.swapaxes(-1, -2) if by_class else codes).reshape(x.shape)


def _class_count(model: ConfigDict, arrays: Mapping[str, np.ndarray]) -> int:
    """0 where there is no class layer."""
    is_two_stage = model.name != "ssd"
    has_background = is_two_stage or model.background != "none"
    return max(class_columns(arrays, is_two_stage) - has_background, 0)


def _class_names(config: ConfigDict, count: int, whole: bool) -> tuple[str, ...]:
    """Column `i` is for the id `i + 1`. An id that the label map skips is its own name."""
    ids = range(1, count + 1)
    numbers = tuple(map(str, ids))
    if not config.init.names:
        return unnamed(ids) if whole else numbers
    path = existing(config.init.names, "--names")
    lines = read_lines(path, ReadOptions())
    if any(re.match(r"item\b\W*(\{|$)", line) for line in lines) and "{" in "".join(lines):
        by_id = read_label_map(path, ReadOptions(), Oddities()).names
    else:
        by_id = dict(enumerate(lines, 1))
    last = max(by_id, default=0)
    if last == count or 0 < last < count == config.init.classes:
        return distinct([by_id.get(id, str(id)) for id in ids])
    if whole:
        raise UserError(
            f"{path} names classes up to the id {last}, and the checkpoint has {count}.\n"
            "Give the checkpoint's own label map as --names."
        )
    return numbers


def mapped(
    stored: Mapping[str, np.ndarray], keras: bool, config: ConfigDict, origin: str, whole: bool
) -> Weights:
    """With `whole`, the checkpoint is to be this very model, and not just a start for it."""
    _check_version(keras, config, origin, whole)
    detector = detectors.build(config, config.init.classes)
    paths = traverse_util.flatten_dict(abstract_variables(config, detector))
    collections = {path[1:]: path[0] for path in paths if not is_range(path)}
    try:
        wanted = foreign_names(config.model, collections, keras)
    except (KeyError, ValueError, IndexError, AttributeError) as error:
        raise UserError(f"The overrides give a model that TensorFlow has not. {_ADVICE}") from error
    found, arrays, sources = _stored_names(wanted.values(), set(stored), keras), {}, {}
    averages = whole and uses_average(config)
    if averages and not any(name.endswith(AVERAGE) for name in stored):
        log.warning("%s holds no moving averages, so its variables are used as they are.", origin)
    for path, name in wanted.items():
        key = "/".join((collections[path], *path))
        sources[key] = own = found.get(name, name)
        if name in found:
            is_averaged = averages and own + AVERAGE in stored
            arrays[key] = _converted(path, name, stored[own + AVERAGE if is_averaged else own])
    needs_all = whole and not config.model.get("proposals_only")
    _check_leftovers(stored, {sources[key] for key in arrays}, origin, needs_all)
    count = _class_count(config.model, arrays)
    if whole and count and count != config.init.classes:
        raise UserError(
            f"{origin} has {count} classes, and num_classes is {config.init.classes}.\n{_ADVICE}"
        )
    names = _class_names(config, count or config.init.classes, whole)
    return Weights(origin, traverse_util.unflatten_dict(arrays, sep="/"), names, _ADVICE, sources)


def _check_version(keras: bool, config: ConfigDict, origin: str, whole: bool) -> None:
    theirs, ours = "tf2" if keras else "tf1", config.init.system
    if not ours or (whole and ours != theirs):
        raise UserError(
            f"{origin} is {theirs.upper()}'s. It needs a pipeline.config with a feature extractor "
            f"that {'ends' if keras else 'does not end'} in _keras."
        )
    if ours != theirs:
        log.warning("%s is %s's, whose networks differ a little.", origin, theirs.upper())


def _check_leftovers(stored: Collection[str], used: set[str], origin: str, whole: bool) -> None:
    """Every array of ResNet-50 is in ResNet-101 too; only the leftovers tell them apart."""
    left = [n for n in stored if n not in used and _KERNEL.fullmatch(n) and not _UNUSED.search(n)]
    if not whole:
        left = [name for name in left if re.search(r"block3/unit_|conv4_block", name)]
    if left and used:
        raise UserError(
            f"{origin} has layers that the config lacks: {first_few(left, 2)}.\n{_ADVICE}"
        )


def read_weights(path: Path, config: ConfigDict, whole: bool) -> Weights:
    stored = Checkpoint(path)
    return mapped(stored, stored.is_keras, config, str(path).removesuffix(".index"), whole)
