"""A `pipeline.config` as a config, with an account of its fields."""

import contextlib
import logging
import os
from pathlib import Path
from typing import NamedTuple, TypeGuard

from ml_collections import ConfigDict

from jaxdet.config import complete, default_config
from jaxdet.config_files import Overrides, override
from jaxdet.data.dataset import Oddities
from jaxdet.data.formats import tfrecord
from jaxdet.data.formats.label_map import read_label_map
from jaxdet.data.options import ReadOptions
from jaxdet.errors import UserError, first_few
from jaxdet.interop.tfod import fine_tuning, training
from jaxdet.interop.tfod.augment import augmentations
from jaxdet.interop.tfod.faster_rcnn import read_faster_rcnn
from jaxdet.interop.tfod.inputs import Need, Paths, read_names, read_records
from jaxdet.interop.tfod.parsing import Entry
from jaxdet.interop.tfod.pipeline import Fields, Pipeline
from jaxdet.interop.tfod.ssd import read_ssd
from jaxdet.nets.layers import style_of

log = logging.getLogger(__name__)

_SUFFIXES = (".config", ".pbtxt", ".prototxt", ".txt")
_MENDS: dict[Need, str] = {
    "train": "--config.data.path=DATASET",
    "eval": "--config.data.path=DATASET",
    "label_map": "--config.data.label_map=FILE",
    "checkpoint": "--config.init.checkpoint=PATH; an empty one starts from scratch",
}


def is_pipeline(config: object) -> TypeGuard[str | os.PathLike[str]]:
    if not isinstance(config, str | os.PathLike):
        return False
    return (path := Path(config).expanduser()).suffix.lower() in _SUFFIXES and not path.is_dir()


class Project(NamedTuple):
    path: Path
    config: ConfigDict
    account: list[Entry]
    absent: list[tuple[Need, str]]  # What the file names and is not here, each with a message.

    def require(self, *needs: Need) -> None:
        for need, message in self.absent:
            if need in needs:
                raise UserError(f"{message}\nMend the path, or give {_MENDS[need]}.")

    def report(self) -> None:
        """What someone who trains should know."""
        if inert := [entry.field.rpartition(".")[2] for entry in self.account if entry.reason]:
            names = first_few(list(dict.fromkeys(inert)), 40)
            log.info("%s: no effect here (`check` says why): %s.", self.path.name, names)
        is_loaded = self.config.init.checkpoint or self.config.init.backbone
        if style_of(self.config.model, "backbone").norm_stored and not is_loaded:
            log.warning(
                "The backbone starts from random values with its batch norm frozen, and will "
                "hardly learn. Give init.checkpoint or init.backbone, or let batch norm train."
            )
        optimizer, steps = self.config.optimizer, self.config.train.steps
        total = optimizer.curve.total_steps if optimizer.schedule == "tfod" else 0
        if total and steps and steps != total:
            log.warning(
                "The learning rate reaches 0 at step %d, and the run ends at %d. To fit the one to "
                "the other, add --config.optimizer.schedule=cosine.", total, steps,
            )  # fmt: skip


def _for_training(config: ConfigDict, root: Fields, paths: Paths, overrides: Overrides) -> None:
    training.read_bias_multiplier(config, root.train_config)
    training.read_epochs(config, root.train_input_reader)
    config.data.augment = augmentations(root.train_config.data_augmentation_options)
    training.read_metrics(config, root.eval_config)
    fine_tuning.read_start(config, root.train_config, paths, overrides)
    fine_tuning.read_frozen(config, root.train_config)
    _, model = root.model.choice("ssd", "faster_rcnn")
    if "data.path" in overrides:
        model.ignore("the classes come from the data", "num_classes")
    elif os.path.isfile(config.init.names):
        with contextlib.suppress(UserError):  # That is for the dataset's reader to report.
            last = max(read_label_map(Path(config.init.names), ReadOptions(), Oddities()).names)
            if last != config.init.classes:
                model.ignore(f"the classes are the label map's, up to the id {last}", "num_classes")


def _for_inference(config: ConfigDict, root: Fields) -> None:
    """What is only for training can stop nothing, and files that are not here are left out."""
    root.ignore("nothing is trained", "train_config", "train_input_reader")
    try:
        training.read_metrics(config, root.eval_config)
    except UserError as error:
        log.warning("%s Any scores will be COCO's.", error)
    here = tuple(pair for pair in config.data.files if tfrecord.shards(Path(pair[1])))
    config.data.files = here or config.data.files
    config.data.label_map = config.data.label_map and config.init.names


def read_project(
    file: str | os.PathLike[str], overrides: Overrides, for_training: bool = True
) -> Project:
    path = Path(file).expanduser()
    pipeline, config = Pipeline(path), default_config()
    root, paths = pipeline.root, Paths(path)
    kind, model = root.model.choice("ssd", "faster_rcnn")
    if model.num_classes < 1:
        raise model.error("num_classes", "needs to be 1 or more.")
    config.init.classes = model.num_classes
    (read_ssd if kind == "ssd" else read_faster_rcnn)(config, model)
    training.read_training(config, root.train_config)
    training.read_evaluation(config, root.eval_config)
    if root.has("graph_rewriter"):
        training.read_rewriter(config, root.graph_rewriter)
    read_names(config, root, paths, overrides)
    read_records(config, root, paths, overrides)
    _check(path, config)  # Before the model is built, to find the names of its variables.
    if for_training:
        _for_training(config, root, paths, overrides)
    else:
        _for_inference(config, root)
    _check(path, config)
    return Project(path, override(config, overrides), pipeline.account(), paths.absent)


def _check(path: Path, config: ConfigDict) -> None:
    try:
        complete(config)
    except UserError as error:
        raise UserError(f"{path} gives a config that cannot run. {error}") from error
