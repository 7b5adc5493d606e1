"""The audit behind `check`: a config and its data, examined without training."""

import contextlib
import copy
import logging
import os
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from jaxdet import detectors, devices
from jaxdet.checking import anchors
from jaxdet.checking.layers import Clusters, cluster, layers_of
from jaxdet.data import audit, canvases, loader
from jaxdet.data.dataset import Dataset, Example, Oddities
from jaxdet.data.layout import rank
from jaxdet.data.soundness import SKIP_MEND, SKIPPED
from jaxdet.data.splits import Splits
from jaxdet.detectors.yolo.network import Described
from jaxdet.errors import UserError
from jaxdet.structs import Instances
from jaxdet.tracing import abstract_variables, check_sizes
from jaxdet.training import start
from jaxdet.training.step import abstract_state, make_step
from jaxdet.transfer import Weights
from jaxdet.viz import plots
from jaxdet.viz.drawing import draw, encode, sheet

_SAMPLES = 16


class DataAudit(NamedTuple):
    splits: Splits
    datasets: dict[str, Dataset]
    oddities: dict[str, Oddities]  # By where they are.
    faults: list[str]  # What would stop a run.


class ConfigAudit(NamedTuple):
    config: ConfigDict  # Resolved.
    training: Dataset
    boxes: np.ndarray  # On the network's canvas.
    remarks: list[str]
    anchors: anchors.Report | None
    layers: list[Described]  # Of a YOLO model, as are the clusters.
    clusters: Clusters | None


@contextlib.contextmanager
def _unsummarised() -> Iterator[None]:
    """Oddities are to be listed in full, so their one-line warnings would only repeat that."""
    log = logging.getLogger(Oddities.__module__)
    log.disabled = True
    try:
        yield
    finally:
        log.disabled = False


def audit_data(config: ConfigDict) -> DataAudit:
    """Every split. It goes on past missing images, so as to tell all that is wrong at once."""
    lenient, datasets, faults = copy.deepcopy(config), {}, []
    lenient.data.skip_missing = True
    with _unsummarised():
        splits = Splits(lenient)
        for name in sorted(splits.source.splits, key=rank):
            try:
                datasets[name] = splits.split(name)
            except UserError as error:
                faults.append(str(error))
    if not datasets:
        raise UserError("\n".join(faults))
    for name, dataset in datasets.items():
        if (lost := dataset.oddities.get(SKIPPED)) and not config.data.skip_missing:
            faults.append(
                f"Split {name}: {len(lost)} images are missing or unreadable, such as {lost[0]}.\n"
                + SKIP_MEND
            )
    oddities = {
        "The dataset": Oddities(
            splits.source.oddities,
            audit.unlisted(datasets),
            audit.overlaps(datasets, config.data.group_by),
        ),
        **{f"Split {name}": Oddities(dataset.oddities) for name, dataset in datasets.items()},
    }
    return DataAudit(splits, datasets, oddities, faults)


def audit_config(config: ConfigDict, splits: Splits) -> ConfigAudit:
    """What training would start from. No weights are loaded or downloaded."""
    training = splits.for_training()
    scored = {name: splits.for_scoring(name, training.class_names) for name in splits.eval_names}
    config = start.resolve(config, training, scored)
    detector = detectors.build(config, len(training.class_names))
    check_sizes(config, detector, training=True)
    first = loader.train_batches(training, config)[0]
    make_step(config, detector).trace(abstract_state(config, detector), first)
    boxes, views = audit.placed_boxes(training, config.data)
    report = _anchor_report(config, boxes, views)
    remarks = audit.remarks(training, scored, boxes)
    if (checkpoint := config.init.checkpoint) and not _is_here(checkpoint):
        remarks.append(f"init.checkpoint is not here, and a new run needs it: {checkpoint}")
    is_yolo = config.model.name == "yolo"
    layers = layers_of(config, len(training.class_names)) if is_yolo else []
    clusters = cluster(boxes, config, layers) if is_yolo else None
    return ConfigAudit(config, training, boxes, remarks, report, layers, clusters)


def _anchor_report(
    config: ConfigDict, boxes: np.ndarray, views: np.ndarray
) -> anchors.Report | None:
    """On the canvas that holds all the others. None if the detector does not tell its grids."""
    if not (grids := getattr(detectors.find(config.model.name), "anchor_grids", None)):
        return None
    whole = copy.deepcopy(config)
    whole.data.size = canvases.extent(config.data)
    return anchors.examine(boxes, views, whole, *grids(whole))


def _is_here(checkpoint: str) -> bool:
    """TensorFlow's are named by the prefix of their files."""
    path = os.path.expanduser(checkpoint)
    return os.path.exists(path) or os.path.exists(f"{path}.index")


def try_network(config: ConfigDict) -> int:
    """Trace a training step without data, for `init.classes`. Gives the count of parameters."""
    config = copy.deepcopy(config)
    config.train.update(
        steps=config.train.steps or 1, batch_size=devices.round_up(1), accumulate=1, norm_splits=1
    )
    detector = detectors.build(config, config.init.classes)
    state, side = abstract_state(config, detector), config.data.mask_side
    truth = Instances.of([0, 0, 1, 1], [0], masks=np.ones((1, side, side), np.uint8))
    example = Example("", np.zeros((*config.data.size, 3), np.uint8), truth)
    item, _ = loader.place(example, config.data, canvases.canvas_for(config.data.size, config.data))
    make_step(config, detector).trace(state, loader.collate([item], 1, config.train.batch_size))
    return sum(x.size for x in jax.tree.leaves(state.variables["params"]))


def try_start(config: ConfigDict, weights: Weights) -> None:
    """Stop if a run could not start from them. Their own classes stand in for the data's."""
    config = copy.deepcopy(config)
    config.data.class_names = weights.class_names
    shapes = abstract_variables(config, detectors.build(config, len(weights.class_names)))
    start.transferred(config, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes), weights)


def pictures(data: DataAudit, setup: ConfigAudit) -> dict[str, bytes]:
    """Files, by name."""
    counts = {name: dataset.class_counts()[1] for name, dataset in data.datasets.items()}
    class_names, report = setup.training.class_names, setup.anchors
    files, shapes = {"classes.png": plots.class_bars(counts, class_names)}, None
    if report:
        fits = {name: fit.ious for name, fit in {"now": report.now, **report.suggestions}.items()}
        files["anchors.png"], shapes = plots.anchor_fits(fits, report.threshold), report.shapes
    elif clusters := setup.clusters:
        files["anchors.png"], shapes = plots.anchor_fits(clusters.ious, 0.5), clusters.now
    files["sizes.png"] = plots.box_sizes(setup.boxes, canvases.extent(setup.config.data), shapes)
    return files | {"samples.png": _samples(setup)}


def _samples(setup: ConfigAudit) -> bytes:
    """A sheet of training examples, as the network gets them."""
    config = copy.deepcopy(setup.config)
    config.train.batch_size = 1
    batches = loader.train_batches(setup.training, config)
    names, drawn = setup.training.class_names, []
    for step in range(_SAMPLES):
        batch = batches[step]
        image = batch.images[0].clip(0, 255).astype(np.uint8)
        drawn.append(draw(image, batch.truth.take(0), names, sides=(384, 512)))
    return encode(sheet(drawn, columns=4), ".png")
