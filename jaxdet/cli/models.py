"""The model that a command's flags name."""

import logging
from argparse import Namespace
from pathlib import Path

from ml_collections import ConfigDict

from jaxdet import api
from jaxdet.errors import UserError
from jaxdet.inference import Model
from jaxdet.interop.portable.bundle import is_bundle

log = logging.getLogger(__name__)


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
