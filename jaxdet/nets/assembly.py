"""What the detectors share in making their four functions from a network and a config."""

import math
from collections.abc import Callable
from typing import Annotated, Any

import flax.linen as nn
import jax.numpy as jnp
import pydantic
from jaxtyping import Array, Float, Int
from ml_collections import ConfigDict

from jaxdet.conventions import detection_limit
from jaxdet.structs import Variables

MapNames = Annotated[tuple[str, ...], pydantic.Field(min_length=1)]  # As in `model.features`.

# Sigmoid scores start at 0.01, or the many negatives swamp the first steps (Lin et al., 2017).
RARE_LOGIT = -math.log(99)


def run(
    network: nn.Module, variables: Variables, *inputs: Any, key: Array | None
) -> tuple[Any, Variables]:
    """Its outputs and its new batch statistics. The `key` is for dropout."""
    rngs = {} if key is None else {"dropout": key}
    outputs, state = network.apply(variables, *inputs, mutable=["batch_stats"], rngs=rngs)
    return outputs, dict(state)


def init_and_apply(network: nn.Module) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """A detector's first two functions, for a network that is called with `(images, train)`."""

    def init(key: Array, images: Array) -> Variables:
        return dict(network.init(key, images, False))

    def apply(
        variables: Variables,
        images: Array,
        sizes: Array,
        *,
        train: bool,
        key: Array | None = None,
        **_: Any,
    ) -> tuple[Any, Variables]:
        return run(network, variables, images, train, key=key)

    return init, apply


def nms_settings(config: ConfigDict, at_least: int = 0) -> dict[str, Any]:
    """`model.nms`, where a `max_detections` of 0 has become enough for the most crowded image."""
    nms = config.model.nms
    enough = max(at_least, detection_limit(config.data.max_objects))
    return {**nms, "max_detections": nms.max_detections or enough}


def window_of(size: Int[Array, "2"]) -> Float[Array, "4"]:
    """The box of a whole image, from its height and width."""
    return jnp.array([0, 0, size[1], size[0]], jnp.float32)
