"""What a run starts from: a config resolved against the data, and its first state."""

import functools
import logging
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from jaxdet import detectors, devices, hosts
from jaxdet.config import complete, uses_average
from jaxdet.data import canvases
from jaxdet.data.dataset import Dataset
from jaxdet.data.opening import absolute
from jaxdet.errors import UserError, first_few
from jaxdet.nets import pretrained
from jaxdet.nets.backbones import BACKBONES
from jaxdet.nets.freezing import check_patterns, frozen_paths, matches
from jaxdet.nets.layers import style_of
from jaxdet.nets.quantization import is_range
from jaxdet.structs import Detector, Variables
from jaxdet.tracing import abstract_variables, blank_images
from jaxdet.training.checkpoints import Rows, read, read_variables
from jaxdet.training.step import TrainState, abstract_state, initial_state, layout
from jaxdet.training.workdir import Workdir
from jaxdet.transfer import Weights, only, shapes, transfer

log = logging.getLogger(__name__)


def resolve(config: ConfigDict, dataset: Dataset, scored: Mapping[str, Dataset]) -> ConfigDict:
    """A copy of a config, with all that it leaves to the data filled in."""
    config = complete(config)
    data, train = config.data, config.train
    if data.class_names not in ((), dataset.class_names):
        raise UserError(
            f"data.class_names is not the dataset's list: {first_few(dataset.class_names)}."
            "\nLeave it empty; it is filled in from the data."
        )
    data.class_names, data.eval_splits = dataset.class_names, tuple(scored)
    ids = tuple(
        dataset.class_ids[name] for name in dataset.class_names if name in dataset.class_ids
    )
    data.class_ids = ids if len(ids) == len(dataset.class_names) else ()
    data.max_objects = max(split.most_objects() for split in (dataset, *scored.values()))
    for fields in (data, *data.join):
        for field in {"path", "image_root", "label_map"} & set(fields):
            fields[field] = absolute(fields[field])
    data.files = tuple((split, absolute(path)) for split, path in data.files)
    if not data.size:
        sizes = canvases.windows(dataset, data)
        median = np.median(np.sort(sizes) if data.resize == "shorter_side" else sizes, axis=0)
        fitted = median * min(1, data.max_side / median.max())
        data.size = tuple(32 * max(1, math.floor(side / 32 + 0.5)) for side in fitted)
    if data.resize == "crop":
        raise UserError(
            "data.resize=crop is a classifier's: it would cut objects off. Use another."
        )
    if data.resize == "shorter_side" and canvases.multiscale(data):
        raise UserError(
            "data.multiscale needs one canvas, and shorter_side has several.\nUse another "
            "data.resize, or empty data.multiscale.factors and data.multiscale.sides."
        )
    train.steps = train.steps or max(
        train.min_steps, math.ceil(train.epochs * len(dataset) / train.batch_size)
    )
    config.eval.every = config.eval.every or max(500, math.ceil(train.steps / 10))
    _check_batch_size(train)
    return config


def _check_batch_size(train: ConfigDict) -> None:
    size, count = train.batch_size, jax.device_count()
    if size % (unit := train.accumulate * math.lcm(count, train.norm_splits)):
        among = [f"{count} device(s)"]
        among += [
            f"train.{f}={train[f]} parts" for f in ("accumulate", "norm_splits") if train[f] > 1
        ]
        nearest = " or ".join(str(n) for n in (size - size % unit, size + -size % unit) if n)
        raise UserError(
            f"train.batch_size is {size}, which does not divide among {' and '.join(among)}. "
            f"Use a multiple of {unit}, such as {nearest}."
        )


def initial_variables(
    config: ConfigDict, detector: Detector, weights: Weights | None = None
) -> Variables:
    """`weights` are those of `init.checkpoint`."""
    # This runs once, so optimising it would take several times longer than it saves.
    init = jax.jit(detector.init, compiler_options={"xla_backend_optimization_level": 0})
    variables = init(jax.random.key(config.seed), blank_images(config))
    ours = flatten_dict(variables)
    taken = flatten_dict(transferred(config, variables, weights)) if weights else {}
    lacking = [p for p in ours if p[1] == "backbone" and p not in taken and not is_range(p)]
    if config.init.backbone and "backbone" not in config.model:
        raise UserError(
            "init.backbone: this model has no backbone of that kind. Use init.checkpoint."
        )
    if (source := config.init.backbone) and (lacking or not weights):
        log.info("Loading %d arrays of the backbone from %s.", len(lacking), source)
        backbone = BACKBONES.bind(config.model.backbone)(style_of(config.model, "backbone"))
        loaded = flatten_dict(pretrained.load_backbone(backbone, variables, source))
        taken |= {path: loaded[path] for path in lacking}
    held = frozen_paths(config.train, variables) - taken.keys()
    if random := sorted("/".join(path[1:]) for path in held if ours[path].ndim > 1):
        fault = f"train.freeze holds kernels that start from random values: {first_few(random, 3)}."
        if weights:
            raise UserError(f"{fault}\nFreeze only what init.checkpoint has weights for.")
        log.warning("%s --config.train.freeze= frees them.", fault)
    return unflatten_dict(ours | taken)


def transferred(config: ConfigDict, fresh: Variables, weights: Weights) -> Variables:
    """The stored arrays that fit, of `init.parts`; less any whose classes cannot be told apart."""
    names = config.data.class_names
    if parts := config.init.parts:
        paths = flatten_dict(fresh)
        check_patterns("init.parts", parts, (path[1:] for path in paths))
        chosen = {p: x for p, x in paths.items() if any(matches(one, p[1:]) for one in parts)}
        weights = weights._replace(variables=only(weights.variables, unflatten_dict(chosen)))
    wider = shapes(abstract_variables(config, detectors.build(config, len(names) + 1)))
    by_class = getattr(detectors.find(config.model.name), "has_class_columns", None)
    if by_class and not by_class(config) and names != weights.class_names:
        steady = {name: x for name, x in shapes(fresh).items() if x == wider[name]}
        like = unflatten_dict(steady, sep="/")
        weights = weights._replace(variables=only(weights.variables, like))
    return transfer(fresh, names, weights, wider)


def placed(config: ConfigDict, variables: Variables) -> TrainState:
    """The state of step 0, on the devices."""
    initial = functools.partial(initial_state, config)
    shardings = layout(config, jax.eval_shape(initial, variables))
    return jax.jit(initial, out_shardings=shardings)(variables)


def resumed(
    config: ConfigDict, detector: Detector, workdir: Workdir, step: int
) -> tuple[TrainState, Rows]:
    """The state of a checkpoint, on the devices, and its unlogged metrics."""
    like = abstract_state(config, detector)

    def stored() -> list[Any]:
        checkpoint = read(workdir, step, like.trees())
        return [jax.tree.leaves(checkpoint.trees), checkpoint.unlogged]

    arrays, unlogged = hosts.on_main(stored)
    trees = jax.tree.unflatten(jax.tree.structure(like.trees()), arrays)
    state = like.replace(step=np.int32(step), seed=np.uint32(config.seed), **trees)
    return jax.tree.map(devices.spread, state, layout(config, like)), unlogged


def stored_weights(config: ConfigDict) -> Weights:
    """Those of the best checkpoint in the workdir that `init.checkpoint` names."""
    run = Workdir(config.init.checkpoint)
    try:
        fields = run.read_config()
        step, variables = read_variables(run, "best", uses_average(fields))
    except UserError as error:
        raise UserError(f"init.checkpoint: {str(error).removeprefix('--workdir: ')}") from error
    return Weights(f"step {step} of {run.path}", variables, fields["data"]["class_names"])
