"""Examples, detections, anchors, filters and feature maps, as pictures."""

import copy
import functools
import math
from collections.abc import Sequence

import cv2
import jax
import matplotlib as mpl
import numpy as np
from flax.traverse_util import flatten_dict

from jaxdet import detectors, ops
from jaxdet.data import canvases, loader
from jaxdet.data.dataset import Dataset, Example
from jaxdet.errors import UserError, suggest
from jaxdet.inference import Model
from jaxdet.ops.anchors import ANCHORS
from jaxdet.ops.matching import MATCHERS
from jaxdet.probe.layers import activations
from jaxdet.probe.runs import outputs
from jaxdet.structs import Batch, Instances
from jaxdet.viz.drawing import SHOWN, class_color, draw, sheet
from jaxdet.viz.pictures import Picture

Images = np.ndarray | Example | Sequence[np.ndarray | Example]
_SMALL, _WIDTH = (320, 320), 960  # The side of one image among several; and that of a sheet.


def _pixels(image: np.ndarray) -> np.ndarray:
    return np.asarray(image).clip(0, 255).astype(np.uint8)


def _drawn(pairs: Sequence[tuple[np.ndarray, Instances]], class_names: Sequence[str]) -> Picture:
    if len(pairs) == 1:
        return Picture.of(draw(*pairs[0], class_names, SHOWN))
    return Picture.of(sheet([draw(*pair, class_names, _SMALL) for pair in pairs], columns=4))


def show(
    data: Dataset | Example | Batch, class_names: Sequence[str] = (), count: int = 8
) -> Picture:
    """An example, or the first of a dataset or a batch, with labels. Ignore regions are grey."""
    if isinstance(data, Example):
        class_names = class_names or getattr(data, "class_names", ())
        alone = jax.tree.map(lambda x: x[None], Batch(data.image, None, data.truth))
        return show(alone, class_names)
    if isinstance(data, Dataset):
        return _drawn([data[i][1:] for i in range(min(count, len(data)))], data.class_names)
    images, truth = jax.device_get((data.images[:count], data.truth))
    pairs = [(_pixels(image), truth.take(i)) for i, image in enumerate(images)]
    return _drawn(pairs, class_names or [*map(str, range(1 + truth.labels.max(initial=0)))])


def detections(model: Model, images: Images, threshold: float | None = None) -> Picture:
    """What it finds in an image or an example, or in several. The default is `eval.threshold`."""
    several = [images] if isinstance(images, np.ndarray | Example) else images
    pixels = [item.image if isinstance(item, Example) else item for item in several]
    found = model.predict(pixels, model.config.eval.threshold if threshold is None else threshold)
    return _drawn([*zip(pixels, found, strict=True)], model.class_names)


def assigned(model: Model, example: Example) -> tuple[Batch, np.ndarray, np.ndarray]:
    """The example on its canvas; every anchor; and the row of the truth that each is matched to."""
    config, module = copy.deepcopy(model.config), detectors.find(model.config.model.name)
    canvas = canvases.canvas_for(example.image.shape[:2], config.data)
    batch = loader.collate(
        [loader.place(example, config.data, canvas)[0]], max(1, len(example.truth.labels)), 1
    )
    item = jax.tree.map(lambda x: x[0], batch)
    if hasattr(module, "matches"):
        own = jax.tree.map(lambda x: x[0], outputs(model, batch))
        anchors, match = jax.jit(functools.partial(module.matches, config))(own, item.truth)
    elif hasattr(module, "anchor_grids"):
        config.data.size = canvas
        levels = ANCHORS.bind(config.model.anchors)(*module.anchor_grids(config), canvas)
        anchors = np.concatenate([level.reshape(-1, 4) for level in levels])
        assign = functools.partial(ops.assign_targets, matcher=MATCHERS.bind(config.model.matcher))
        match = jax.jit(assign)(anchors, item.truth).match
    else:
        raise UserError(f"{config.model.name} has neither `matches` nor `anchor_grids`.")
    return item, np.asarray(anchors), np.asarray(match)


def matches(model: Model, example: Example) -> Picture:
    """Each object, with the number of its anchors; beside it, those anchors in its colour.

    An anchor-free detector's are its cells, and Faster R-CNN's those of its first stage.
    """
    item, anchors, match = assigned(model, example)
    image, truth, rows = _pixels(item.images), item.truth, np.arange(len(item.truth.labels))
    counts = np.bincount(match[match >= 0], minlength=len(rows))
    names = (*(getattr(example, "class_names", ()) or model.config.data.class_names), "")
    captions = [
        f"{names[label]}: {count}" for label, count in zip(truth.labels, counts, strict=True)
    ]
    objects = draw(image, truth.replace(labels=rows, masks=None), captions, (640, 640))
    zoom, dimmed = len(objects) / len(image), cv2.resize(image, objects.shape[1::-1]) // 2
    boxes = (zoom * anchors[match >= 0]).round().astype(int)
    for box, row in zip(boxes, match[match >= 0], strict=True):
        cv2.rectangle(dimmed, box[:2].tolist(), box[2:].tolist(), class_color(row))
        cv2.circle(dimmed, ((box[:2] + box[2:]) // 2).tolist(), 2, class_color(row), cv2.FILLED)
    return Picture.of(sheet([objects, dimmed], columns=2))


def _grid(patches: np.ndarray) -> Picture:
    """Of `[n, h, w, 3]` from 0 to 1, enlarged without smoothing."""
    count, height, width, _ = patches.shape
    columns = min(count, math.ceil((2 * count * height / width) ** 0.5))
    zoom = min(_WIDTH / columns, 240) / width
    size = max(1, round(zoom * width)), max(1, round(zoom * height))
    each = [
        cv2.resize(_pixels(255 * x), size, interpolation=cv2.INTER_NEAREST_EXACT) for x in patches
    ]
    return Picture.of(sheet(each, columns))


def filters(model: Model, layer: str = "", count: int = 64) -> Picture:
    """A convolution's first filters: by default those that read the image, in its colours.

    Any other filter shows up to 16 of its input channels in a square: red above 0, blue below.
    """
    arrays = flatten_dict(model.variables["params"], sep="/")
    kernels = {path: x for path, x in arrays.items() if x.ndim == 4}
    if layer:
        own = [path for path in kernels if f"{path}/".startswith(f"{layer}/")]
    else:
        own = sorted(kernels, key=lambda path: kernels[path].shape[2] != 3)
    if not own:
        raise UserError(f"There is no convolution in '{layer}'. {suggest(layer, kernels)}")
    weights = np.asarray(kernels[own[0]]).transpose(3, 0, 1, 2)[:count]
    weights = 0.5 + weights / np.maximum(2 * abs(weights).max((1, 2, 3), keepdims=True), 1e-12)
    if weights.shape[-1] == 3:
        return _grid(weights)
    side = math.isqrt(min(weights.shape[-1], 16))
    tiled = weights[..., : side**2].reshape(*weights.shape[:3], side, side).transpose(0, 3, 1, 4, 2)
    tiled = tiled.reshape(len(weights), side * weights.shape[1], -1)
    return _grid(mpl.colormaps["RdBu_r"](tiled)[..., :3])


def feature_maps(model: Model, image: np.ndarray | Example, layer: str, count: int = 32) -> Picture:
    """The first channels of what a module puts out, each from its least value to its greatest."""
    [(name, array), *_] = activations(model, image, layer).items()
    if array.ndim != 4:
        raise UserError(f"{name} puts out {list(array.shape)}, which is no feature map.")
    maps = array[0].astype(np.float32).transpose(2, 0, 1)[:count]
    least, spans = maps.min((1, 2), keepdims=True), np.ptp(maps, (1, 2), keepdims=True)
    shares = (maps - least) / np.maximum(spans, 1e-12)
    return _grid(mpl.colormaps["viridis"](shares)[..., :3])
