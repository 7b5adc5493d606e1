"""Quantisation-aware training (Jacob et al., 2018): floats held to the values of integers.

Every kernel is rounded, and so is every activation that a layer passes to `quantized`. The range of
an activation is a moving average, which lives among the `batch_stats`. Gradients pass straight
through the rounding.
"""

import contextvars
import dataclasses
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from flax import traverse_util
from jax import lax
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from jaxdet.errors import UserError
from jaxdet.structs import Detector, Variables

Path = tuple[str, ...]
_STATS, _SUFFIX = "batch_stats", "_range"


def is_range(path: Path) -> bool:
    return path[-1].endswith(_SUFFIX)


def straight_through(value: Array, like: Array) -> Array:
    """`value`, with the gradient of `like`."""
    return lax.stop_gradient(value) + (like - lax.stop_gradient(like))


def fake_quantize(x: Array, low: Array, high: Array, steps: int) -> Array:
    """The nearest of `steps + 1` even levels. The range is shifted so that 0 is one of them.

    Outside the range there is no gradient. An empty range changes nothing.
    """
    low, high = lax.stop_gradient((jnp.minimum(low, 0), jnp.maximum(high, 0)))
    step = jnp.where(high > low, (high - low) / steps, 1)
    least = -jnp.floor(0.5 - low / step)
    levels = jnp.floor(x / step + 0.5)
    kept = levels.clip(least, least + steps)
    rounded = straight_through(kept * step, jnp.where(kept == levels, x, 0))
    return jnp.where(high > low, rounded, x).astype(x.dtype)


@dataclasses.dataclass
class _Pass:
    """One run of a network."""

    bits: int
    ranges: dict[Path, Array]  # As they were before it.
    is_on: Array | bool = True
    decay: Array | None = None  # None: the ranges stay.
    seen: set[Path] = dataclasses.field(default_factory=set)


_current = contextvars.ContextVar[_Pass | None]("quantization", default=None)


def quantized(module: nn.Module, name: str, x: Array) -> Array:
    """An activation in a module, under `train.quantize`. Otherwise `x` itself.

    A module that runs on several maps has one range for them all.
    """
    if not (now := _current.get()):
        return x
    name += _SUFFIX
    if module.is_initializing():
        module.put_variable(_STATS, name, jnp.zeros(2))
        return x
    path = (_STATS, *module.path, name)
    old: Float[Array, "2"] = now.ranges[path]
    if now.decay is not None:
        if not module.is_mutable_collection(_STATS):
            raise UserError("train.quantize needs a detector that lets its batch_stats change.")
        extremes = lax.stop_gradient(jnp.stack([x.min(), x.max()]))
        low, high = now.decay * old + (1 - now.decay) * extremes
        if path in now.seen:
            others: Array = module.get_variable(_STATS, name)
            low, high = jnp.minimum(low, others[0]), jnp.maximum(high, others[1])
        module.put_variable(_STATS, name, jnp.stack([low, high]))
        now.seen.add(path)
    return jnp.where(now.is_on, fake_quantize(x, old[0], old[1], 2**now.bits - 1), x)


def _norm_factor(flat: dict[Path, Array], kernel: Path, epsilon: float) -> Array | float:
    """What folding the batch norm after a kernel would multiply it by."""
    layer = kernel[1:-2] if kernel[-2] == "conv" else kernel[1:-1]
    variance = flat.get((_STATS, *layer, "norm", "var"))
    if variance is None or kernel[-1] != "kernel":
        return 1.0
    factor = flat.get(("params", *layer, "norm", "scale"), 1) * lax.rsqrt(variance + epsilon)
    return lax.stop_gradient(jnp.where(factor == 0, 1, factor))


def quantize_kernels(
    variables: Variables, config: ConfigDict, is_on: Array | bool = True
) -> Variables:
    """The variables that a quantised model computes with. A kernel has `2**bits - 1` levels.

    With a range for each output channel, batch norm may be folded in afterwards. With one for the
    whole kernel, it is the folded kernel that is rounded.
    """
    settings, flat = config.train.quantize, traverse_util.flatten_dict(variables)
    steps = 2**settings.bits - 2
    for path, x in flat.items():
        if path[0] != "params" or not path[-1].endswith("kernel"):
            continue
        if settings.per_channel:
            reach = abs(x).max(tuple(range(x.ndim - 1)))
            rounded = fake_quantize(x, -reach, reach, steps)
        else:
            style = {**config.model.get("style", {}), **config.model.get(f"{path[1]}_style", {})}
            factor = _norm_factor(flat, path, style.get("norm_epsilon", 1e-5))
            folded = x * factor
            rounded = fake_quantize(folded, folded.min(), folded.max(), steps) / factor
        flat[path] = jnp.where(is_on, rounded, x)
    return traverse_util.unflatten_dict(flat)


def with_quantization(detector: Detector, config: ConfigDict) -> Detector:
    """Outside training it is always quantised. In training, from the step `delay` on."""
    settings = config.train.quantize

    def run(now: _Pass, function: Any, *args: Any, **kwargs: Any) -> Any:
        token = _current.set(now)
        try:
            return function(*args, **kwargs)
        finally:
            _current.reset(token)

    def init(key: Array, images: Array) -> Variables:
        return run(_Pass(settings.bits, {}), detector.init, key, images)

    def apply(variables: Variables, *args: Any, train: bool, **kwargs: Any) -> Any:
        now = _Pass(settings.bits, traverse_util.flatten_dict(variables))
        if train:
            step = kwargs["step"]
            # The decay ramps up, so that the ranges keep up with the first steps.
            now.is_on, now.decay = step >= settings.delay, jnp.minimum(0.999, step / (9 + step))
        rounded = quantize_kernels(variables, config, now.is_on)
        return run(now, detector.apply, rounded, *args, train=train, **kwargs)

    return detector._replace(init=init, apply=apply) if settings.bits else detector
