"""Initial values and penalties, given to the parameters that a config's patterns choose.

Patterns are as in `freezing`. Of several that match, the first counts.
"""

import functools
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import traverse_util
from jaxtyping import Array
from ml_collections import ConfigDict

from jaxdet.nets.freezing import by_pattern
from jaxdet.parts import NonNegative, Parts, Positive
from jaxdet.structs import Detector, Scalars, Variables

Shape = tuple[int, ...]


def constant(key: Array, shape: Shape, *, of: str, value: float = 0.0) -> Array:
    return jnp.full(shape, value, jnp.float32)


def normal(
    key: Array,
    shape: Shape,
    *,
    of: str,
    mean: float = 0.0,
    stddev: NonNegative = 1.0,
    truncated: bool = False,  # True: a draw past two deviations is made again.
) -> Array:
    if truncated:
        return mean + stddev * jax.random.truncated_normal(key, -2, 2, shape)
    return mean + stddev * jax.random.normal(key, shape)


def variance_scaling(
    key: Array,
    shape: Shape,
    *,
    of: str,
    scale: Positive = 2.0,
    mode: Literal["fan_in", "fan_out", "fan_avg"] = "fan_in",
    uniform: bool = False,
) -> Array:
    """He et al. (2015). As in TensorFlow, a depthwise kernel's channels count as its inputs."""
    is_depthwise = len(shape) == 4 and shape[2] == 1
    drawn = (*shape[:2], shape[3], 1) if is_depthwise else shape
    drawn = drawn if len(drawn) > 1 else (math.prod(shape), 1)
    kind: Any = "uniform" if uniform else "truncated_normal"
    return jax.nn.initializers.variance_scaling(scale, mode, kind)(key, drawn).reshape(shape)


INITIALIZERS = Parts(
    constant=constant,
    normal=normal,
    variance_scaling=variance_scaling,
    glorot=functools.partial(variance_scaling, scale=1.0, mode="fan_avg", uniform=True),
)


def with_initializers(detector: Detector, rules: Sequence[Mapping[str, Any]]) -> Detector:
    def init(key: Array, images: Array) -> Variables:
        variables = detector.init(key, images)
        flat = traverse_util.flatten_dict(variables["params"])
        pairs = [(rule["of"], rule) for rule in rules]
        for path, rule in by_pattern("init.rules", pairs, variables["params"]).items():
            own = jax.random.fold_in(key, zlib.crc32("/".join(path).encode()))
            flat[path] = INITIALIZERS.bind(rule)(own, flat[path].shape)
        return variables | {"params": traverse_util.unflatten_dict(flat)}

    return detector._replace(init=init) if rules else detector


def with_penalties(detector: Detector, train: ConfigDict) -> Detector:
    """Adds the loss term `regularization`: `l1 * sum(|w|)` and `l2 / 2 * sum(w**2)`."""

    def loss(*args: Any, params: Variables, **kwargs: Any) -> tuple[Scalars, Scalars]:
        terms, metrics = detector.loss(*args, params=params, **kwargs)
        flat, total = traverse_util.flatten_dict(params), jnp.zeros(())
        for field, size in {"l1": jnp.abs, "l2": lambda x: jnp.square(x) / 2}.items():
            for path, weight in by_pattern(f"train.{field}", train[field], params).items():
                total += weight * size(flat[path]).sum() if weight else 0
        return terms | {"regularization": total}, metrics

    return detector._replace(loss=loss) if train.l1 or train.l2 else detector
