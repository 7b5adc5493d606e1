"""The Python entry points. The commands call these same functions."""

import logging
import os
from pathlib import Path

import jax
from ml_collections import ConfigDict

from jaxdet import devices
from jaxdet.config import complete
from jaxdet.config_files import Overrides, load_config, override
from jaxdet.errors import UserError
from jaxdet.inference import Model, abstract_variables
from jaxdet.interop import state_dicts, torchvision
from jaxdet.parts import watch_imports
from jaxdet.runtime import tune_process
from jaxdet.training import loop
from jaxdet.training.checkpoints import read_variables
from jaxdet.training.start import stored_weights
from jaxdet.training.workdir import Workdir
from jaxdet.transfer import Weights, check_fit, only

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def _given(config: ConfigDict | PathLike) -> ConfigDict:
    return load_config(config) if isinstance(config, str | os.PathLike) else complete(config)


def train(config: ConfigDict | PathLike, workdir: PathLike) -> Model:
    """Train and evaluate, or resume. Returns the model that `load(workdir)` gives."""
    tune_process()
    config = _given(config)
    if config.init.names and not _is_foreign(config.init.checkpoint):
        raise UserError("--names is for a file of weights in init.checkpoint. Leave it out.")
    loop.train(config, Workdir(workdir), _initial_weights)
    return load(workdir, config=config)


def _is_foreign(checkpoint: str) -> bool:
    path = Path(checkpoint).expanduser()
    return path.is_file() or (path.suffix.lower() in state_dicts.SUFFIXES and not path.is_dir())


def _initial_weights(config: ConfigDict) -> Weights:
    if not _is_foreign(config.init.checkpoint):
        return stored_weights(config)
    path = Path(config.init.checkpoint).expanduser()
    weights = torchvision.read_weights(path, config, config.init.names)
    if not torchvision.has_conventions(config):
        log.warning("These weights learnt with other anchors. %s", weights.advice)
    return weights


def load(
    source: ConfigDict | PathLike,
    *,
    weights: PathLike | None = None,
    names: PathLike | None = None,
    checkpoint: int | str = "best",
    overrides: Overrides | None = None,
    config: ConfigDict | PathLike | None = None,
    trust_code: bool = False,
) -> Model:
    """Open a trained model. Needs neither its data nor the network.

    Args:
        source: A workdir or, with `weights`, a config.
        weights: A file of another system's weights.
        names: A text file that names the classes of `weights`, one a line.
        checkpoint: `best` (the latest, where no best is kept), `latest`, or a step.
        overrides: Fields to change, such as `{"model.nms.iou_threshold": 0.6}`.
        config: The run's config, given again to vouch for the modules that it names.
        trust_code: Import whatever modules the workdir names.
    """
    tune_process()
    if weights is not None:
        if checkpoint != "best":
            raise UserError("--checkpoint chooses a step of a workdir; --weights has only one.")
        return _with_weights(override(_given(source), overrides or {}), Path(weights), names)
    if isinstance(source, ConfigDict) or str(source).endswith(":torchvision") or names is not None:
        raise UserError(
            "A config, or --names, goes with --weights (weights=). Else give a workdir."
        )
    folder = Workdir(source)
    with watch_imports() as vouched:
        if config is not None:
            _given(config)
    vouched |= set(map(str, (overrides or {}).values()))  # Such as `model.backbone=mine.Net`.
    with watch_imports(allowed=None if trust_code else vouched):
        stored = complete(folder.read_config())
    resolved = override(stored, overrides or {})
    step, variables = read_variables(folder, checkpoint, averaged=resolved.train.ema > 0)
    return _fitted(resolved, Weights(os.fspath(source), variables, resolved.data.class_names), step)


def _with_weights(config: ConfigDict, path: Path, names: PathLike | None) -> Model:
    if (path := path.expanduser()).is_dir():
        raise UserError(f"--weights: {path} is a folder. Open a training run with --workdir.")
    weights = torchvision.read_weights(path, config, os.fspath(names or config.init.names))
    config.data.class_names = weights.class_names or ("object",)  # Its class layer is missing.
    config.data.size = config.data.size or (config.data.max_side,) * 2
    model = _fitted(config, weights)
    if not torchvision.has_conventions(config):
        raise UserError(
            f"The weights in {path} have this config's shapes, but learnt with other anchors, and "
            f"would give wrong boxes.\n{weights.advice}"
        )
    return model


def _fitted(config: ConfigDict, weights: Weights, step: int = 0) -> Model:
    model = Model(config, {}, step)
    wanted = abstract_variables(config, model.detector)
    if config.model.get("proposals_only"):  # The first stage of a whole detector will do.
        weights = weights._replace(variables=only(weights.variables, wanted))
    check_fit(weights, wanted)
    model.variables = jax.device_put(weights.variables, devices.replicated())
    return model
