"""What tracing a detector tells, without computing anything."""

import copy

import jax
import numpy as np
from ml_collections import ConfigDict

from jaxdet.data import canvases
from jaxdet.errors import UserError
from jaxdet.structs import Detector, Variables


def blank_images(config: ConfigDict) -> np.ndarray:
    """What `Detector.init` takes."""
    return np.zeros((1, *canvases.canvas_for(config.data.size, config.data), 3), np.uint8)


def abstract_variables(config: ConfigDict, detector: Detector) -> Variables:
    """The shapes and types of a detector's variables, without computing them."""
    return jax.eval_shape(detector.init, jax.random.key(0), blank_images(config))


def check_sizes(config: ConfigDict, detector: Detector, training: bool = False) -> None:
    """Stop now, and not at its first use, if the network cannot take a size that a field sets."""
    data = config.data
    sizes = {canvases.scaled(data, factor).size: "eval.scales" for factor in config.eval.scales}
    if training:  # An odd multiple of 32, and an even one.
        sizes |= dict.fromkeys(canvases.multiscale(data)[:2], "data.multiscale")
    for (height, width), field in sizes.items():
        other = copy.deepcopy(config)
        other.data.size = height, width
        try:
            if abstract_variables(other, detector) != abstract_variables(config, detector):
                raise UserError("its weights are for one size.")
        except UserError as error:
            ranges = "data.multiscale.factors and data.multiscale.sides"
            raise UserError(
                f"{field}: the network cannot take {width}x{height}: {error}\n"
                f"Empty {field if field == 'eval.scales' else ranges}."
            ) from error
