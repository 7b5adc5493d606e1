"""Another system's file of weights, read by the rules that its config and its name call for."""

import copy
import logging
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from jaxdet import detectors
from jaxdet.errors import UserError
from jaxdet.interop import state_dicts, torchvision
from jaxdet.interop.darknet import training
from jaxdet.interop.darknet import weights as darknet
from jaxdet.interop.portable import bundle
from jaxdet.interop.tfod import checkpoint as tf_checkpoint
from jaxdet.interop.tfod import weights as tfod
from jaxdet.tracing import abstract_variables
from jaxdet.transfer import Weights, check_fit, mean_weights

log = logging.getLogger(__name__)


def file_of(checkpoint: str) -> Path | None:
    """The file that `init.checkpoint` names. None: it names a workdir, or nothing."""
    path = Path(checkpoint).expanduser()
    if checkpoint and (table := tf_checkpoint.locate(path)):
        return table
    is_named_so = path.suffix.lower() in (*state_dicts.SUFFIXES, ".weights", ".backup")
    is_named_so |= ".conv." in path.name
    return path if path.is_file() or (is_named_so and not path.is_dir()) else None


def _tensorflow(path: Path, config: ConfigDict) -> Path | None:
    """The table of the TensorFlow checkpoint there. A config of the TF API takes nothing else."""
    table = tf_checkpoint.locate(path)
    if not table and config.init.system:
        raise UserError(
            f"There is no TensorFlow checkpoint at {path}.\nGive the start that its files share, "
            "such as ckpt-0 for ckpt-0.index, or their folder."
        )
    return table


def _is_darknet(path: Path, config: ConfigDict) -> bool:
    """Whether it is to be read so. The file and the config must agree on that."""
    is_yolo = config.model.name == "yolo"
    if is_yolo and not darknet.is_darknet(path):
        raise UserError(f"{path} is named as PyTorch's weights are. A YOLO config takes Darknet's.")
    if not is_yolo and path.suffix.lower() == ".weights":
        raise UserError(f"{path} is Darknet's. Give its .cfg as --config.")
    return is_yolo


def prepare_training(config: ConfigDict, seen: int | None = None) -> None:
    """Check the fields about such a file, and apply its image counter if that is to be kept.

    `seen` is the counter that a run has begun with, and which then needs the file no more.
    """
    init, path = config.init, file_of(config.init.checkpoint)
    if init.names and not path and not init.classes:  # A cfg finds its names, needed or not.
        raise UserError("--names is for a file of weights in init.checkpoint. Leave it out.")
    if init.keep_counter and not config.train.seen:
        if seen is None:
            if not path or not _is_darknet(path, config):
                raise UserError("init.keep_counter is for Darknet's weights in init.checkpoint.")
            seen = darknet.Header.of(path).seen
        training.continue_from(config, seen)
    training.remark_on(config)


def initial_weights(path: Path, config: ConfigDict) -> Weights:
    if bundle.is_bundle(path):
        return bundle.read(path).weights(path)
    if table := _tensorflow(path, config):
        return tfod.read_weights(table, config, whole=False)
    if _is_darknet(path, config):
        weights, header = darknet.read_weights(path, config, whole=False)
        if 0 < header.seen < config.train.steps * config.train.batch_size and not config.train.seen:
            log.info(
                "Starting at step 0. To go on from the weights' counter, %d images, add "
                "--config.init.keep_counter.", header.seen,
            )  # fmt: skip
        return weights
    weights = torchvision.read_weights(path, config)
    if not torchvision.has_conventions(config):
        log.warning("These weights learnt with other anchors. %s", weights.advice)
    return weights


def whole_weights(paths: Sequence[Path], config: ConfigDict) -> Weights:
    """The mean of files that each hold a whole model. The config takes the first one's classes."""
    config.data.size = config.data.size or (config.data.max_side,) * 2
    others = [_whole(path, copy.deepcopy(config)) for path in paths[1:]]
    return mean_weights([_whole(paths[0], config), *others])


def _whole(path: Path, config: ConfigDict) -> Weights:
    if table := _tensorflow(path, config):
        weights = tfod.read_weights(table, config, whole=True)
        config.data.class_names = weights.class_names
        config.data.class_ids = tuple(range(1, 1 + len(weights.class_names)))
        if config.train.quantize.bits:
            log.warning("TensorFlow's ranges of activations are not read: this runs in float.")
            config.train.quantize.bits = 0
        return weights
    if path.is_dir():
        raise UserError(f"--weights: {path} is a folder. Open a training run with --workdir.")
    if _is_darknet(path, config):
        weights, header = darknet.read_weights(path, config, whole=True)
        config.data.class_names = weights.class_names
        config.model.header = tuple(header)
        return weights
    weights = torchvision.read_weights(path, config)
    config.data.class_names = weights.class_names or ("object",)  # Its class layer is missing.
    if not torchvision.has_conventions(config):
        detector = detectors.build(config, len(config.data.class_names))
        check_fit(weights, abstract_variables(config, detector))  # That says more, if it fails.
        raise UserError(
            f"The weights in {path} have this config's shapes, but learnt with other anchors, and "
            f"would give wrong boxes.\n{weights.advice}"
        )
    return weights
