"""A list of layers as a network, and what can be told of it without running it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from ml_collections import ConfigDict

from jaxdet.detectors.yolo.detection import Detection
from jaxdet.detectors.yolo.region import Region
from jaxdet.detectors.yolo.scale import Yolo
from jaxdet.detectors.yolo.slots import Head, Size
from jaxdet.errors import UserError
from jaxdet.nets import darknet
from jaxdet.nets.forms.window import Image
from jaxdet.nets.layers import Style
from jaxdet.parts import Parts

Section = Mapping[str, Any]

HEADS: dict[str, Callable[..., Head]] = dict(region=Region, yolo=Yolo, detection=Detection)
LAYERS = Parts(
    convolutional=darknet.convolutional,
    local=darknet.local,
    connected=darknet.connected,
    activation=darknet.activation,
    batchnorm=darknet.batchnorm,
    maxpool=darknet.maxpool,
    avgpool=darknet.avgpool,
    reorg=darknet.reorg,
    route=darknet.route,
    shortcut=darknet.shortcut,
    upsample=darknet.upsample,
    dropout=darknet.dropout,
    softmax=darknet.softmax,
    **HEADS,
)
_GREY = np.array([[77], [150], [29]], np.float32) / 256  # As Darknet reads a one-channel image.


class LayerError(UserError):
    """It knows its layer, so that a reader of files can name the line."""

    def __init__(self, index: int, name: str, cause: str) -> None:
        super().__init__(f"model.layers.{index} ({name}): {cause}")
        self.index, self.cause = index, cause


def heads_of(layers: Sequence[Section]) -> dict[int, Head]:
    return {i: LAYERS.bind(layer)() for i, layer in enumerate(layers) if layer["name"] in HEADS}


def scope(index: int) -> str:
    """What a layer's variables lie under, within `layers`. The zeros keep them in order."""
    return f"{index:03}"


class _Layer(nn.Module):
    run: Callable[[nn.Module, Image], Image]

    @nn.compact
    def __call__(self, x: Image) -> Image:
        return self.run(self, x)


class _Layers(nn.Module):
    sections: Sequence[Section]
    style: Style
    classes: int

    @nn.compact
    def __call__(self, x: Image, train: bool) -> list[Image]:
        heads, outputs = heads_of(self.sections), [x]
        for index, section in enumerate(self.sections):
            wanted = heads[index + 1].channels(self.classes) if index + 1 in heads else 0
            place = darknet.Place(self, self.style, train, outputs[1:], wanted)
            try:
                if head := heads.get(index):
                    head.check(outputs[-1].shape[1:], self.classes)
                    outputs.append(jax.vmap(head.activate)(outputs[-1].astype(jnp.float32)))
                else:
                    layer = nn.remat(_Layer) if self.style.remat else _Layer
                    run = functools.partial(_run, section, place)
                    outputs.append(layer(run, name=scope(index))(outputs[-1]))
            except UserError as error:
                raise LayerError(index, section["name"], str(error)) from error
        return outputs


def _run(section: Section, place: darknet.Place, module: nn.Module, x: Image) -> Image:
    return LAYERS.bind(section)(place._replace(module=module), x)


class Network(nn.Module):
    """From images in 0 to 255 to a list: its own input, and then the output of every layer."""

    model: ConfigDict
    classes: int

    @nn.compact
    def __call__(self, images: Image, train: bool) -> list[Image]:
        x, channels = images.astype(jnp.float32) / 255, self.model.channels
        if (x.shape[-1], channels) == (3, 1):
            x = jnp.dot(x, _GREY, precision="highest")
        if x.shape[-1] != channels:
            raise UserError(f"model.channels is {channels}, but images have 3, or 1 as grey.")
        layers = _Layers(self.model.layers, Style(**self.model.style), self.classes, name="layers")
        return layers(x, train)


class Described(NamedTuple):
    """A layer."""

    input: tuple[int, ...]  # Height, width and channels.
    output: tuple[int, ...]
    arrays: dict[str, tuple[int, ...]]  # The shapes of its variables, by their whole names.
    flops: int  # The multiplications and additions of its kernel, for one image.


def describe(model: ConfigDict, size: Size, classes: int) -> list[Described]:
    plain = dataclasses.asdict(Style(tuned=False))  # It traces fastest.
    model = ConfigDict({**model, "style": plain})
    images = jax.ShapeDtypeStruct((1, *size, model.channels), jnp.uint8)
    run = functools.partial(Network(model, classes).init_with_output, train=False)
    outputs, variables = jax.eval_shape(lambda x: run(jax.random.key(0), x), images)
    arrays: list[dict[str, tuple[int, ...]]] = [{} for _ in model.layers]
    for path, array in traverse_util.flatten_dict(variables).items():
        arrays[int(path[2])]["/".join(path)] = array.shape
    layers = []
    for index, own in enumerate(arrays):
        before, after = outputs[index].shape[1:], outputs[index + 1].shape[1:]
        kernel = own.get(f"params/layers/{scope(index)}/kernel", (0,))
        uses = after[0] * after[1] if len(kernel) == 4 else 1
        layers.append(Described(before, after, own, 2 * uses * math.prod(kernel)))
    return layers
