"""YOLO, versions 1 to 4: a list of Darknet's layers, with one or more heads among them.

The loss has the value that Darknet prints, and the gradient that Darknet follows. A list that ends
in a softmax and has no head is a classifier, whose detections are its best classes.
"""

import functools
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from flax import struct
from jax import lax
from jaxtyping import Array
from ml_collections import ConfigDict

from jaxdet import ops
from jaxdet.detectors.yolo.folding import prepare
from jaxdet.detectors.yolo.network import LAYERS, Network, heads_of
from jaxdet.detectors.yolo.scale import Fork
from jaxdet.detectors.yolo.slots import Head, Moment, Prediction
from jaxdet.errors import UserError
from jaxdet.nets.assembly import nms_settings, run
from jaxdet.nets.layers import Style
from jaxdet.ops.suppression import NMSSettings
from jaxdet.parts import Count, Natural, NonNegative, Settings
from jaxdet.structs import Detector, Instances, Scalars, Variables

__all__ = ["LEAST_SIDE", "ModelSettings", "build", "has_class_columns", "matches", "prepare"]

LEAST_SIDE = 1  # Of `data.size`. No backbone's stride binds a list of layers.
_MANY = 1000  # Darknet has no limit on detections.


class ModelSettings(Settings):
    name: str = "yolo"
    layers: Annotated[tuple[Annotated[Any, LAYERS.check], ...], pydantic.Field(min_length=1)]
    channels: Count = 3  # Of the input.
    style: Style = Style()
    nms: NMSSettings = NMSSettings(iou_threshold=0.45, score_threshold=0.005)
    distance_power: NonNegative = 0.0  # Above 0, NMS spares boxes whose centres lie apart.
    proposals_only: bool = False  # True: boxes have no class, and score their objectness.
    top_k: Count = 5  # A classifier's answers.
    held: tuple[Natural, Natural] = (0, 0)  # So many layers get no gradient for so many steps.
    fork: Fork = "alexeyab"  # Whose files it reads and writes.
    # The version and the image counter of the file that it was read from.
    header: tuple[Natural, Natural, Natural, Natural] | tuple[()] = ()


class Outputs(struct.PyTreeNode):
    maps: tuple[Array, ...]  # What enters each head or, with none, what leaves the last layer.
    size: tuple[int, int] = struct.field(pytree_node=False)  # Of the network's input.


def is_classifier(model: ConfigDict) -> bool:
    return model.name == "yolo" and not heads_of(model.layers)


def has_class_columns(config: ConfigDict) -> bool:
    """`[detection]` has the classes of all its cells first, which `transfer` cannot follow."""
    return all(layer["name"] != "detection" for layer in config.model.layers)


def _extent(size: tuple[int, int]) -> np.ndarray:
    """What turns a head's boxes, which are shares of the image, into pixels."""
    height, width = size
    return np.array([width, height, width, height], np.float32)


def _in_shares(truth: Instances, size: tuple[int, int]) -> Instances:
    ignore = jnp.zeros_like(truth.valid) if truth.ignore is None else truth.ignore
    return Instances(truth.boxes / _extent(size), truth.labels, truth.valid, ignore=ignore)


def matches(config: ConfigDict, outputs: Outputs, truth: Instances) -> tuple[Array, Array]:
    """As they are once the rules for a run's start have lapsed."""
    size, classes, heads = outputs.size, len(config.data.class_names), heads_of(config.model.layers)
    truth = _in_shares(truth, size)
    late = Moment(jnp.array(jnp.inf), jnp.ones(1), jax.random.key(0))
    each = (
        (head.priors(x, size, classes), head.errors(x, truth, size, classes, late).match)
        for head, x in zip(heads.values(), outputs.maps, strict=True)
    )
    priors, match = map(jnp.concatenate, zip(*each, strict=True))
    return priors * _extent(size), match


def build(config: ConfigDict, num_classes: int) -> Detector:
    model, train = config.model, config.train
    network, heads = Network(model, num_classes), heads_of(model.layers)
    nms = nms_settings(config, at_least=_MANY) | {"distance_power": model.distance_power}
    parts = train.batch_size / train.accumulate * np.arange(1, 1 + train.accumulate)

    def init(key: Array, images: Array) -> Variables:
        blank = jnp.zeros((*images.shape[:3], model.channels))
        return {"params": {}} | dict(network.init(key, blank, False))

    def apply(
        variables: Variables,
        images: Array,
        sizes: Array,
        *,
        train: bool,
        step: Array | int = 0,
        key: Array | None = None,
        **_: Any,
    ) -> tuple[Outputs, Variables]:
        if train and all(model.held):
            variables = _held(variables, model.held[0], jnp.asarray(step < model.held[1]))
        outputs, state = run(network, variables, images, train, key=key)
        # The list starts with the input, so the item of a layer's number is what enters it.
        maps = tuple(outputs[index].astype(jnp.float32) for index in heads or [-1])
        return Outputs(maps, (images.shape[1], images.shape[2])), state

    def loss(
        outputs: Outputs, truth: Instances, *, step: Array, key: Array, **_: Any
    ) -> tuple[Scalars, Scalars]:
        if not heads:
            raise UserError("This network has no head, so it can only predict. It is no detector.")
        images, truth = len(truth.boxes), _in_shares(truth, outputs.size)
        seen = float(train.seen) + step * float(train.batch_size)

        def of_head(head: Head, x: Array) -> tuple[Scalars, Array, Array]:
            def one(x: Array, truth: Instances, key: Array) -> Any:
                return head.errors(x, truth, outputs.size, num_classes, Moment(seen, parts, key))

            errors = jax.vmap(one)(lax.stop_gradient(x), truth, jax.random.split(key, images))
            # Darknet prints the mean of its heads' costs, and follows the sum of their deltas.
            costs = {name: cost / len(heads) for name, cost in head.costs(errors).items()}
            # This term is 0, and its gradient is the one that the deltas ask for.
            costs["object"] -= ((x - lax.stop_gradient(x)) * errors.descent).sum()
            return costs, errors.pairs.sum(), errors.iou.sum()

        each = map(of_head, heads.values(), outputs.maps)
        costs, count, iou = jax.tree.map(lambda *values: sum(values), *each)
        terms = {name: cost / images for name, cost in costs.items()}
        return terms, {"positives": count / images, "iou": iou / jnp.maximum(count, 1)}

    def detect(maps: tuple[Array, ...], size: tuple[int, int]) -> Instances:
        each = (h.predict(x, size, num_classes) for h, x in zip(heads.values(), maps, strict=True))
        boxes, objectness, scores = Prediction(*map(jnp.concatenate, zip(*each, strict=True)))
        if model.proposals_only:
            scores = objectness[:, None]
        return ops.multiclass_nms(boxes, scores, **nms)

    def classify(maps: tuple[Array, ...], size: tuple[int, int]) -> Instances:
        if model.layers[-1]["name"] != "softmax":
            raise UserError(
                "This network ends in neither a head nor a softmax, so it finds nothing."
            )
        scores, labels = lax.top_k(maps[0].ravel(), min(model.top_k, maps[0].size))
        whole = jnp.tile(jnp.array([0.0, 0.0, 1.0, 1.0]), (len(labels), 1))
        return Instances(whole, labels, jnp.ones(len(labels), bool), scores)

    def decode(outputs: Outputs, sizes: Array) -> Instances:
        answer = functools.partial(detect if heads else classify, size=outputs.size)
        found = jax.vmap(answer)(outputs.maps)
        return found.replace(boxes=found.boxes * _extent(outputs.size))

    return Detector(init, apply, loss, decode)


def _held(variables: Variables, count: int, is_held: Array) -> Variables:
    """While `is_held`, the first `count` layers get no gradient."""

    def hold(x: Array) -> Array:
        return jnp.where(is_held, lax.stop_gradient(x), x)

    layers = {
        name: jax.tree.map(hold, own) if int(name) < count else own
        for name, own in variables["params"]["layers"].items()
    }
    return {**variables, "params": {"layers": layers}}
