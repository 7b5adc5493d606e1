"""The Python entry points. The commands call these same functions."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from jaxdet import config_files, devices, hosts
from jaxdet.config import complete, uses_average
from jaxdet.config_files import Overrides, override
from jaxdet.data import tiles
from jaxdet.errors import UserError
from jaxdet.inference import Model, checked_image
from jaxdet.interop import foreign, portable
from jaxdet.interop.darknet.cfg import read_config
from jaxdet.interop.portable import bundle
from jaxdet.interop.portable.agreement import Agreement
from jaxdet.interop.tfod.project import is_pipeline, read_project
from jaxdet.outputs import Output
from jaxdet.runtime import tune_process
from jaxdet.tracing import abstract_variables, check_sizes
from jaxdet.training import loop, planning
from jaxdet.training.checkpoints import read_variables, saved_steps
from jaxdet.training.eval_data import sample_images
from jaxdet.training.start import stored_weights
from jaxdet.training.workdir import Workdir
from jaxdet.transfer import Weights, averaged, check_fit, only
from jaxdet.user_code import watch_imports

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


class Export(NamedTuple):
    files: list[Path]
    agreement: Agreement


def load_config(name: ConfigDict | PathLike, overrides: Overrides | None = None) -> ConfigDict:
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
    hosts.on_main(Workdir(workdir).check_free)
    run = plan(config, workdir, overrides)
    loop.train(run, initial_weights)
    is_averaged = uses_average(run.config)
    # A list, since no tuple crosses between hosts.
    best: Any = hosts.on_main(lambda: list(read_variables(run.workdir, "best", is_averaged)))
    step, variables = best
    weights = Weights(os.fspath(workdir), variables, run.config.data.class_names)
    return _fitted(complete(run.config), weights, step)


def plan(
    config: ConfigDict | PathLike, workdir: PathLike, overrides: Overrides | None = None
) -> planning.Plan:
    """What `train` would run."""
    tune_process()
    folder = Workdir(workdir)
    hosts.on_main(folder.check_usable)
    stored = hosts.on_main(lambda: json.dumps(folder.read_config() if saved_steps(folder) else {}))
    begun = json.loads(stored)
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
    return planning.plan(config, folder)


def initial_weights(config: ConfigDict) -> Weights:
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
        source: A workdir, a safetensors export or, with `weights`, a config.
        weights: A file of another system's weights. Of several, their mean.
        names: A text file that names the classes of `weights`, one a line.
        checkpoint: `best` (the latest, where no best is kept), `latest`, or a step. Of
            several, their mean.
        overrides: Fields to change, such as `{"model.nms.iou_threshold": 0.6}`.
        config: The run's config, given again to vouch for the modules that it names.
        trust_code: Import whatever modules the workdir names.
    """
    tune_process()
    steps, overrides = _several(checkpoint), overrides or {}
    is_config = isinstance(source, ConfigDict) or _is_cfg(source) or is_pipeline(source)
    paths = [] if weights is None else [Path(path).expanduser() for path in _several(weights)]
    files = paths or ([] if is_config else [Path(source).expanduser()])
    is_export = bool(files) and all(map(bundle.is_bundle, files))
    if (paths or is_export) and steps != ["best"]:
        raise UserError("--checkpoint chooses a step of a workdir; --weights has only one.")
    if is_export:
        if names is not None:
            raise UserError(f"{files[0]} names its own classes. Leave out --names.")
        return _load_exports(files, overrides, source if paths else config, trust_code)
    if paths:
        named = {} if names is None else {"init.names": os.fspath(names)}
        given = _given(source, {**overrides, **named}, paths[0])
        return _fitted(given, foreign.whole_weights(paths, given))
    if is_config or str(source).endswith(":torchvision") or names is not None:
        raise UserError(
            "A config, or --names, goes with --weights (weights=). Else give a workdir."
        )
    return _load_run(source, steps, overrides, config, trust_code)


def _load_exports(
    files: list[Path], overrides: Overrides, config: ConfigDict | PathLike | None, trust_code: bool
) -> Model:
    fields, variables, step = bundle.mean(files)
    resolved = _trusted(fields, overrides, config, trust_code)
    return _fitted(resolved, Weights(str(files[0]), variables, resolved.data.class_names), step)


def _load_run(
    workdir: PathLike,
    steps: list[int | str],
    overrides: Overrides,
    config: ConfigDict | PathLike | None,
    trust_code: bool,
) -> Model:
    folder = Workdir(workdir)
    resolved = _trusted(folder.read_config(), overrides, config, trust_code)
    chosen = dict(read_variables(folder, step, uses_average(resolved)) for step in steps)
    mean = Weights(os.fspath(workdir), averaged([*chosen.values()]), resolved.data.class_names)
    return _fitted(resolved, mean, max(chosen))


def _trusted(
    fields: Mapping[str, Any],
    overrides: Overrides,
    config: ConfigDict | PathLike | None,
    trust_code: bool,
) -> ConfigDict:
    """A stored config. It may name only the code that the user's own `config` does."""
    with watch_imports() as vouched:
        if config is not None:
            _given(config)
    vouched |= set(map(str, overrides.values()))  # Such as `model.backbone=mine.Net`.
    with watch_imports(allowed=None if trust_code else vouched):
        stored = complete(fields)
    return override(stored, overrides)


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
    check_sizes(config, model.detector)
    model.variables = jax.device_put(weights.variables, devices.replicated(local=True))
    return model


def export(
    model: Model, format: str, path: PathLike, images: Sequence[np.ndarray] | None = None
) -> Export:
    """Write `stablehlo`, `onnx` or `safetensors`, once it is seen to find what the model does.

    Args:
        path: A file, or a folder for `model.FORMAT`. Only an earlier export is replaced.
        images: Those to compare on. By default a few of the run's validation images or, where
            those are not at hand, generated ones.
    """
    paths = portable.destinations(format, Path(path).expanduser())
    output, names = Output(paths[0].parent), [path.name for path in paths]
    output.check(names, [])
    images = sample_images(model) if images is None else [*map(checked_image, images)]
    settings = model.config.eval
    has_views = tiles.Tiling.of(model.config).size or settings.flip or settings.scales
    if has_views and format != "safetensors":
        log.warning("The export sees one view of one image: tiles and averaging are left to you.")
    with jax.default_matmul_precision("highest"):  # A GPU would round more than an export differs.
        files, agreement = portable.checked_files(model, format, images)
    for name, content in zip(names, files, strict=True):
        output.write(name, content)
    return Export(paths, agreement)
