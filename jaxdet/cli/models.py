"""The model that a command's flags name."""

import logging
from argparse import Namespace

from jaxdet import api
from jaxdet.errors import UserError
from jaxdet.inference import Model

log = logging.getLogger(__name__)


def load_model(flags: Namespace) -> Model:
    if flags.weights is not None and not flags.config:
        raise UserError(
            "--weights needs its --config: a .cfg, a .config, or one like faster_rcnn:torchvision."
        )
    if flags.config and flags.workdir:
        log.info("Fields come from the workdir and from overrides; --config only vouches for code.")
    return api.load(
        flags.workdir or flags.config,
        weights=flags.weights,
        names=flags.names,
        checkpoint=flags.checkpoint.split(","),
        overrides=flags.overrides,
        config=flags.config,
        trust_code=flags.trust_code,
    )
