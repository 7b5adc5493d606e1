"""Augmentations: pure functions of an example and a generator. Resizing comes after them all."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.random import Generator

from jaxdet.data.augment import color, cropping, darknet, geometric, mixing, tf_color, tf_geometric
from jaxdet.data.augment.context import Context
from jaxdet.data.dataset import Example
from jaxdet.data.images import Size
from jaxdet.errors import UserError
from jaxdet.parts import Parts

AUGMENTATIONS = Parts(
    flip=geometric.flip,
    quarter_turn=geometric.quarter_turn,
    rotate=geometric.rotate,
    scale_jitter=cropping.scale_jitter,
    zoom_out=cropping.zoom_out,
    ssd_crop=cropping.ssd_crop,
    crop_to_aspect=cropping.crop_to_aspect,
    pad_to_aspect=cropping.pad_to_aspect,
    random_tile=cropping.random_tile,
    color_jitter=color.color_jitter,
    hsv=color.hsv,
    greyscale=color.greyscale,
    jitter=darknet.jitter,
    jitter_borders=darknet.jitter_borders,
    distort=darknet.distort,
    covering_crop=tf_geometric.covering_crop,
    pad=tf_geometric.pad,
    square_crop=tf_geometric.square_crop,
    rescale=tf_geometric.rescale,
    large_scale_jitter=tf_geometric.large_scale_jitter,
    jitter_boxes=tf_geometric.jitter_boxes,
    brightness=tf_color.brightness,
    contrast=tf_color.contrast,
    gamma=tf_color.gamma,
    hue=tf_color.hue,
    saturation=tf_color.saturation,
    speckle=tf_color.speckle,
    black_patches=tf_color.black_patches,
    noise_patch=tf_color.noise_patch,
    jpeg=tf_color.jpeg,
    mosaic=mixing.mosaic,
    mixup=mixing.mixup,
)

Pipeline = Callable[[Example, Generator, Callable[[], Example], Size], Example]


def pipeline(sections: Sequence[Mapping[str, Any]], class_names: tuple[str, ...]) -> Pipeline:
    """A list of augmentations as one. Its third argument gives examples to those that mix them."""
    steps = [(section["name"], *_bound(section)) for section in sections]

    def run(
        example: Example,
        rng: Generator,
        another: Callable[[], Example],
        canvas: Size,
        count: int = len(steps),
    ) -> Example:
        for done, (name, augment, takes_context) in enumerate(steps[:count]):

            def draw(done: int = done) -> Example:
                return run(another(), rng, another, canvas, done)

            context = Context(class_names, draw, canvas)
            example = augment(example, rng, context) if takes_context else augment(example, rng)
            if not isinstance(example, Example):
                raise UserError(
                    f"data.augment: '{name}' returned {type(example).__name__}. Return an example, "
                    "as in example._replace(image=...)."
                )
        return example

    return run


def greatest_zoom(sections: Sequence[Mapping[str, Any]]) -> float:
    """By how much they may enlarge part of an image. Infinite where one may count in pixels."""

    def zoom(section: Mapping[str, Any]) -> float:
        parameters = inspect.signature(AUGMENTATIONS.bind(section)).parameters
        settings = {name: parameter.default for name, parameter in parameters.items()}
        match section["name"]:
            case "flip" | "zoom_out" | "color_jitter" | "hsv" | "greyscale":
                return 1.0
            case "scale_jitter":
                return max(1, *settings["scales"]) * settings["aspect"] ** 0.5
            case "ssd_crop":
                return 1 / settings["min_scale"]
        return math.inf

    return math.prod(map(zoom, sections))


def _bound(section: Mapping[str, Any]) -> tuple[Callable[..., Any], bool]:
    """The function, and whether it takes a context."""
    augment = AUGMENTATIONS.bind(section)
    signature = inspect.signature(augment)
    takes_context = list(signature.parameters)[2:3] == ["context"] and "context" not in section
    try:
        signature.bind(*range(2 + takes_context))
    except TypeError as error:
        raise UserError(
            f"data.augment: '{section['name']}' must take (example, rng, *, settings) or "
            f"(example, rng, context, *, settings): {error}."
        ) from error
    return augment, takes_context
