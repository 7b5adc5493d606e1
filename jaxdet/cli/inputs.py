"""The model and the config that a command's flags name."""

import logging
from argparse import Namespace
from pathlib import Path

from ml_collections import ConfigDict

from jaxdet import api
from jaxdet.config_files import Overrides
from jaxdet.data.opening import absolute
from jaxdet.data.splits import source_options
from jaxdet.errors import UserError
from jaxdet.inference import Model
from jaxdet.interop.portable.bundle import is_bundle
from jaxdet.interop.tfod.project import Project, is_pipeline, read_project

log = logging.getLogger(__name__)


def paths(*given: str | None) -> list[Path]:
    """Those of the flags that were given."""
    return [Path(path).expanduser() for path in given if path]


def load_model(flags: Namespace) -> Model:
    if not flags.config and not all(is_bundle(Path(p).expanduser()) for p in flags.weights or ()):
        raise UserError(
            "--weights needs its --config: a .cfg, a .config, or one like faster_rcnn:torchvision."
        )
    if flags.config and flags.workdir:
        log.info("Fields come from the workdir and from overrides; --config only vouches for code.")
    return api.load(
        flags.workdir or flags.config or ConfigDict(),
        weights=flags.weights,
        names=flags.names,
        checkpoint=flags.checkpoint.split(","),
        overrides=flags.overrides,
        config=flags.config,
        trust_code=flags.trust_code,
    )


def read_config(name: str | ConfigDict, overrides: Overrides) -> tuple[Project | None, ConfigDict]:
    """A config, with its project if it is a `pipeline.config`."""
    if is_pipeline(name):
        project = read_project(name, overrides)
        return project, project.config
    return None, api.load_config(name, overrides)


def refuse_inside_dataset(folder: Path, config: ConfigDict) -> None:
    """What is written there would be read as part of the dataset."""
    for dataset in source_options(config.data).datasets():
        root = Path(absolute(dataset.path)).resolve()
        if dataset.path and folder.resolve().is_relative_to(root):
            raise UserError(
                f"--output: {folder} is inside the dataset. Choose a folder outside it."
            )
