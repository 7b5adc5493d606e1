"""The Python entry points. The commands call these same functions."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from jaxdet import config_files, devices
from jaxdet.config import complete, uses_average
from jaxdet.config_files import Overrides, override
from jaxdet.errors import UserError
from jaxdet.inference import Model, abstract_variables
from jaxdet.interop import foreign
from jaxdet.interop.darknet.cfg import read_config
from jaxdet.interop.tfod.project import is_pipeline, read_project
from jaxdet.parts import watch_imports
from jaxdet.runtime import tune_process
from jaxdet.training import loop
from jaxdet.training.checkpoints import read_variables, saved_steps
from jaxdet.training.start import stored_weights
from jaxdet.training.workdir import Workdir
from jaxdet.transfer import Weights, averaged, check_fit, only

PathLike = str | os.PathLike[str]


def load_config(name: PathLike, overrides: Overrides | None = None) -> ConfigDict:
    """A config from `FILE.py`, `FILE.cfg`, `FILE.config` or a built-in name[:VARIANT].

    `overrides` maps paths such as `train.steps` to values.
    """
    return _given(name, overrides)


def _given(
    config: ConfigDict | PathLike,
    overrides: Overrides | None = None,
    weights: Path | None = None,
    begun: Mapping[str, Any] | None = None,
) -> ConfigDict:
    """The `weights` that it is for, or the fields of a run that has `begun`, tell a cfg's fork."""
    overrides = overrides or {}
    if not isinstance(config, str | os.PathLike):
        return override(config, overrides)
    if is_pipeline(config):
        return read_project(config, overrides, for_training=not weights).config
    if not _is_cfg(config):
        return config_files.load_config(config, overrides)
    tune_process()  # A cfg is scaled to the devices, and counting them starts JAX.
    file, fork = config_files.file_and_variant(config)
    if begun and begun["model"]["name"] == "yolo":
        fork = fork or begun["model"]["fork"]
        overrides = {"train.gpus": begun["train"]["gpus"], **overrides}
    weights = weights or foreign.file_of(str(overrides.get("init.checkpoint", "")))
    return read_config(
        Path(file).expanduser(), overrides.get("model.fork", fork), overrides, weights
    )


def _is_cfg(config: PathLike) -> bool:
    file = Path(config_files.file_and_variant(config)[0]).expanduser()
    return file.suffix.lower() == ".cfg" and not file.is_dir()


def train(
    config: ConfigDict | PathLike, workdir: PathLike, *, overrides: Overrides | None = None
) -> Model:
    """Train and evaluate, or resume. Returns the model that `load(workdir)` gives."""
    tune_process()
    folder = Workdir(workdir)
    folder.check_usable()
    begun = folder.read_config() if saved_steps(folder) else None
    if is_pipeline(config):
        project = read_project(config, overrides or {})
        project.require("train", "eval", "label_map")
        if not begun:
            project.require("checkpoint")
        project.report()
        config = project.config
    else:
        config = _given(config, overrides, begun=begun)
    foreign.prepare_training(config, begun["train"].get("seen", 0) if begun else None)
    loop.train(config, folder, _initial_weights)
    return load(workdir, config=config)


def _initial_weights(config: ConfigDict) -> Weights:
    path = foreign.file_of(config.init.checkpoint)
    return foreign.initial_weights(path, config) if path else stored_weights(config)


def load(
    source: ConfigDict | PathLike,
    *,
    weights: PathLike | Sequence[PathLike] | None = None,
    names: PathLike | None = None,
    checkpoint: int | str | Sequence[int | str] = "best",
    overrides: Overrides | None = None,
    config: ConfigDict | PathLike | None = None,
    trust_code: bool = False,
) -> Model:
    """Open a trained model. Needs neither its data nor the network.

    Args:
        source: A workdir or, with `weights`, a config.
        weights: A file of another system's weights. Of several, their mean.
        names: A text file that names the classes of `weights`, one a line.
        checkpoint: `best` (the latest, where no best is kept), `latest`, or a step. Of
            several, their mean.
        overrides: Fields to change, such as `{"model.nms.iou_threshold": 0.6}`.
        config: The run's config, given again to vouch for the modules that it names.
        trust_code: Import whatever modules the workdir names.
    """
    tune_process()
    steps = _several(checkpoint)
    if weights is not None:
        if steps != ["best"]:
            raise UserError("--checkpoint chooses a step of a workdir; --weights has only one.")
        paths = [Path(path).expanduser() for path in _several(weights)]
        named = {} if names is None else {"init.names": os.fspath(names)}
        given = _given(source, {**(overrides or {}), **named}, paths[0])
        return _fitted(given, foreign.whole_weights(paths, given))
    is_config = isinstance(source, ConfigDict) or _is_cfg(source) or is_pipeline(source)
    if is_config or str(source).endswith(":torchvision") or names is not None:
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
    chosen = dict(read_variables(folder, step, uses_average(resolved)) for step in steps)
    variables = averaged([*chosen.values()])
    mean = Weights(os.fspath(source), variables, resolved.data.class_names)
    return _fitted(resolved, mean, max(chosen))


def _several(given: Any) -> list[Any]:
    if not (items := list(given) if isinstance(given, list | tuple) else [given]):
        raise UserError("Give one or more checkpoints, or files of weights; the list is empty.")
    return items


def _fitted(config: ConfigDict, weights: Weights, step: int = 0) -> Model:
    model = Model(config, {}, step)
    wanted = abstract_variables(config, model.detector)
    if config.model.get("proposals_only"):  # The first stage of a whole detector will do.
        weights = weights._replace(variables=only(weights.variables, wanted))
    check_fit(weights, wanted)
    model.variables = jax.device_put(weights.variables, devices.replicated())
    return model
