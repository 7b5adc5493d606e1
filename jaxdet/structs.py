"""The few structures that every part of jaxdet passes around."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import numpy as np
from flax import struct

# NumPy on the host and JAX on a device; the structures below travel between the two.
Tensor: TypeAlias = Any
Variables: TypeAlias = dict[str, Any]
Scalars: TypeAlias = dict[str, jax.Array]


class Instances(struct.PyTreeNode):
    """Ground truth, proposals or detections: `n` rows, with any leading batch axes.

    The last four may be None.

    Attributes:
        boxes: float32 `[n, 4]`, as `[x1, y1, x2, y2]` in pixels.
        labels: int32 `[n]`, from 0. There is no background class.
        valid: bool `[n]`. False rows are padding, whatever else they hold.
        scores: float32 `[n]`, for detections.
        ignore: bool `[n]`. Regions that are neither object nor background: crowds, difficult ones.
        masks: uint8 `[n, m, m]`, 0 to 255, each stretched over its own box. Predicted
            ones are float32.
        areas: `[n]`. What COCO's size ranges go by, where that is not the area of the box.
    """

    boxes: Tensor
    labels: Tensor
    valid: Tensor
    scores: Tensor = None
    ignore: Tensor = None
    masks: Tensor = None
    areas: Tensor = None

    @classmethod
    def of(cls, boxes: Any, labels: Any, **optional: Tensor) -> Self:
        """Unpadded rows on the host, from lists or arrays."""
        labels = np.asarray(labels, np.int32)
        boxes = np.asarray(boxes, np.float32).reshape(-1, 4)
        return cls(boxes, labels, np.ones(len(labels), bool), **optional)

    def ignored(self) -> np.ndarray:
        """`ignore`, or all False where there is none. On the host."""
        return np.zeros(self.valid.shape, bool) if self.ignore is None else self.ignore

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """The rows of all, on the host. They must have the same fields."""
        return jax.tree.map(lambda *fields: np.concatenate(fields), *parts)

    def moved(self, x: float, y: float) -> Self:
        return self.replace(boxes=self.boxes + np.array([x, y, x, y], np.float32))

    def take(self, index: Any) -> Self:
        """Index the first axis of every field: an image of a batch, or rows of an image."""
        return jax.tree.map(lambda field: field[index], self)

    def pad(self, count: int) -> Self:
        """Add invalid rows up to `count`, on the host."""

        def grow(field: np.ndarray) -> np.ndarray:
            filler = np.zeros((count - len(field), *field.shape[1:]), field.dtype)
            return np.concatenate([field, filler])

        return jax.tree.map(grow, self)


class Batch(struct.PyTreeNode):
    """What a step consumes.

    Attributes:
        images: uint8 `[b, h, w, 3]`, RGB; float32 where `data.resample` asks for it.
        sizes: int32 `[b, 2]`. Each image's height and width, less padding below and to the right.
        truth: padded to `[b, n]`, in the pixels of `images`.
    """

    images: Tensor
    sizes: Tensor
    truth: Instances


class Detector(NamedTuple):
    """A detector is four pure functions. Every array in `outputs` has the batch as its first axis.

    Attributes:
        init: `(key, images) -> variables`
        apply: `(variables, images, sizes, *, train, step, key, truth) -> (outputs, model state)`
        loss: `(outputs, truth, *, params, step, key) -> ({name: loss term}, {name: metric})`
        decode: `(outputs, sizes) -> Instances`
    """

    init: Callable[[jax.Array, Tensor], Variables]
    apply: Callable[..., tuple[Any, Variables]]
    loss: Callable[..., tuple[Scalars, Scalars]]
    decode: Callable[[Any, Tensor], Instances]
