"""From a cfg's keys to how a config trains: its batches, optimiser and augmentations."""

import logging
import math
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from jaxdet.detectors.yolo.network import HEADS, scope
from jaxdet.errors import UserError
from jaxdet.interop.darknet.layers import warn_unfollowed
from jaxdet.interop.darknet.sections import Section
from jaxdet.interop.darknet.weights import LAYOUTS

log = logging.getLogger(__name__)

# A classifier's crops, and Darknet's use of its machine.
_IDLE = {"min_crop", "max_crop", "aspect", "max_chart_loss", "optimized_memory", "use_cuda_graph"}
_IDLE |= {"B1", "B2", "eps", "inputs", "workspace_size_limit_MB", "try_fix_nan", "loss_scale"}


def read_training(config: ConfigDict, net: Section, layers: Sequence[Section], gpus: int) -> None:
    """Darknet gives each GPU a whole batch, multiplies the rate, and counts all their batches."""
    batch = max(net.number("batch", 1), 1)
    parts = min(max(net.number("subdivisions", 1), 1), batch)
    config.train.update(batch_size=gpus * (batch // parts * parts), accumulate=parts, gpus=gpus)
    config.train.steps = math.ceil(net.number("max_batches", 0) / gpus)
    _optimizer(config, net, gpus)
    _per_layer(config, layers)
    heads = [section for section in layers if section.name in HEADS]
    for head in heads:
        head.read |= {"jitter", "resize", "random"}  # Only the last one's count.
    config.data.augment = _augmentations(config, net, (heads or layers)[-1])
    if heads and heads[-1].name != "detection" and (factor := heads[-1].number("random", 0.0)) > 0:
        factor = 1.4 if factor == 1 else max(factor, 1 / factor)
        ranges: dict[str, dict[str, Any]] = {
            "pjreddie": dict(sides=(320, 608), final_steps=200 // gpus),
            "alexeyab": dict(factors=(1 / factor, factor), final_steps=100 // gpus),
        }
        config.data.multiscale.update(final="largest", **ranges[config.model.fork])
    if unread := [key for key in net.unread(_IDLE) if net.text(key) != "0"]:
        warn_unfollowed(net.path, {net.entries[key].line: key for key in unread})


def _optimizer(config: ConfigDict, net: Section, gpus: int) -> None:
    optimizer, rate = config.optimizer, net.number("learning_rate", 0.001)
    optimizer.update(name="sgd", learning_rate=gpus * rate, clip_norm=0, schedule="darknet")
    optimizer.update(momentum=net.number("momentum", 0.9), weight_decay=net.number("decay", 0.0001))
    if net.number("adam", 0):
        # Darknet adds its epsilon to the root of a sum over the batch, and we to that of a mean.
        epsilon = net.number("eps", 1e-6 if config.model.fork == "alexeyab" else 1e-7)
        optimizer.update(name="adam", epsilon=epsilon * gpus / config.train.batch_size)
        optimizer.update(momentum=net.number("B1", 0.9), square_decay=net.number("B2", 0.999))
    policy = optimizer.policy
    policy.kind = net.text("policy", "constant")
    for key in "burn_in", "power", "step", "scale", "gamma", "sgdr_cycle", "sgdr_mult":
        policy[key] = net.number(key, policy[key])
    steps, scales = net.numbers("steps", int), net.numbers("scales", float)
    if policy.kind == "steps":
        if not 0 < len(steps) <= len(scales):
            raise net.fault("steps", "policy=steps needs steps=, and one of scales= for each.")
        policy.update(steps=steps, scales=scales[: len(steps)])
    least = net.number("learning_rate_min", 1e-5)
    if policy.kind == "sgdr" and rate:
        policy.floor = least / rate


def _per_layer(config: ConfigDict, layers: Sequence[Section]) -> None:
    names = {i: f"layers/{scope(i)}" for i, layer in enumerate(layers) if layer.name in LAYOUTS}
    frozen, factors = [], []
    for index, layer in enumerate(layers):
        if (factor := layer.number("learning_rate", 1.0)) != 1 and index in names:
            factors.append((names[index], factor))
        if (stop := layer.number("stopbackward", 0)) > 1 and config.model.fork == "alexeyab":
            config.model.held = (index + 1, stop // config.train.gpus)  # Only until that iteration.
        elif stop:
            frozen = [name for i, name in names.items() if i <= index]
    if config.model.fork == "pjreddie":  # Its files have no place for these.
        frozen += [f"{names[i]}/norm/bias" for i in names if layers[i].name == "batchnorm"]
    config.train.freeze, config.optimizer.multipliers = tuple(frozen), tuple(factors)


def _augmentations(config: ConfigDict, net: Section, last: Section) -> tuple[dict[str, Any], ...]:
    is_head = last.name in HEADS
    amount, zoom = (last.number("jitter", 0.2), last.number("resize", 1.0)) if is_head else (0, 1)
    jitter = dict(name="jitter_borders", amount=amount, resize=zoom)
    if config.model.fork == "pjreddie" and last.name != "detection":
        jitter = dict(name="jitter", amount=amount)
    colours = {key: net.number(key, 1.0) for key in ("saturation", "exposure")}
    hue, angle = abs(net.number("hue", 0.0)), net.number("angle", 0.0)
    steps: list[tuple[Any, dict[str, Any]]] = [
        (angle, dict(name="rotate", degrees=min(abs(angle), 180), probability=1)),
        (True, jitter),
        (net.number("mosaic", 0), dict(name="mosaic", probability=0.5)),
        (net.number("mixup", 0), dict(name="mixup")),
        (hue or {*colours.values()} != {1}, dict(name="distort", hue=hue, **colours)),
        (net.number("flip", 1), dict(name="flip")),
    ]
    return tuple(step for is_on, step in steps if is_on)


def continue_from(config: ConfigDict, seen: int) -> None:
    """Start where an image counter stands in the schedule, and run for what is left of it."""
    train = config.train
    if not train.steps:
        raise UserError("init.keep_counter needs the whole schedule's length, in train.steps.")
    if (done := seen // train.batch_size) >= train.steps:
        log.warning("The weights' counter, %d images, is past the schedule. Starting at 0.", seen)
    else:
        train.seen, train.steps = seen, train.steps - done
        log.info("Going on from iteration %d, for %d steps.", done * train.gpus, train.steps)


def remark_on(config: ConfigDict) -> None:
    """Tell of the scaling to devices, and of what a cfg often holds that would waste a run."""
    train, policy = config.train, config.optimizer.policy
    if train.gpus > 1:
        log.info(
            f"For {train.gpus} devices, the batch and the rate are {train.gpus} times the cfg's, "
            "and a step counts as so many iterations. --config.train.gpus=1 leaves them as written."
        )
    if config.optimizer.schedule != "darknet":
        return
    if train.batch_size == train.gpus:
        log.warning("The batch is 1, as in a cfg that is set for testing. Raise train.batch_size.")
    if not train.seen and 0 < train.steps * train.gpus <= policy.burn_in:
        log.warning(
            f"The run ends within its burn-in of {policy.burn_in}, at a rate near 0. "
            "Lower optimizer.policy.burn_in."
        )
