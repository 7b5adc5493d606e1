"""What the heads share. A slot is one box of one cell, and holds `x, y, w, h, object, classes...`.

Heads see one image, and their boxes are shares of its width and height. As in Darknet, a head does
not differentiate a loss: it states each output's `delta`, the target less the prediction.
"""

import abc
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array, Bool, Float, Int

from jaxdet import ops
from jaxdet.errors import UserError
from jaxdet.ops.anchors import Size
from jaxdet.ops.boxes import centers_and_sizes
from jaxdet.ops.matching import best_pairs
from jaxdet.parts import Positive, as_tuple
from jaxdet.structs import Instances, Scalars

Map = Float[Array, "h w c"]

_MAX_LOG_SIZE = 16  # A wild code must still give a finite area.


def _paired(values: Any) -> Any:
    """From pairs, or from a cfg's one list."""
    items = [as_tuple(item) for item in as_tuple(values)]
    if any(len(item) != 1 for item in items):
        return values
    return [[side for (side,) in items[i : i + 2]] for i in range(0, len(items), 2)]


Anchors = Annotated[
    tuple[tuple[Positive, Positive], ...],
    pydantic.Field(min_length=1),
    pydantic.BeforeValidator(_paired),
]


class Prediction(NamedTuple):
    boxes: Float[Array, "n 4"]
    objectness: Float[Array, "n"]
    scores: Float[Array, "n k"]


class Moment(NamedTuple):
    """Where training stands, for the rules that hold only at its start."""

    seen: Float[Array, ""]  # Images before this update.
    parts: Float[Array, "p"]  # The images of this update so far, after each of its parts.
    key: Array

    def share_before(self, images: int) -> Float[Array, ""]:
        """Of the update's parts, those at whose end fewer images have been seen."""
        return (self.seen + self.parts < images).mean()


class Errors(NamedTuple):
    descent: Map  # Minus the gradient of the head's input.
    costs: Scalars  # Sums of squared deltas: `box`, `object` and `class`.
    pairs: Array  # The number of those of a slot and an object.
    iou: Array  # Summed over them.
    match: Int[Array, "n"]  # The row of the truth that each slot learns, or `NEGATIVE`.


class Head(abc.ABC):
    """`size` is the height and width of the network's input."""

    @abc.abstractmethod
    def channels(self, classes: int) -> int:
        """Those that it takes."""

    @abc.abstractmethod
    def activate(self, x: Map) -> Map:
        """The layer's output."""

    @abc.abstractmethod
    def predict(self, x: Map, size: Size, classes: int) -> Prediction: ...

    @abc.abstractmethod
    def errors(self, x: Map, truth: Instances, size: Size, classes: int, now: Moment) -> Errors: ...

    def priors(self, x: Map, size: Size, classes: int) -> Float[Array, "n 4"]:
        """Each slot's anchor, which is the box of a code of 0."""
        return self.predict(jnp.zeros_like(x), size, classes).boxes

    def costs(self, errors: Errors) -> Scalars:
        """Those of a batch."""
        return jax.tree.map(jnp.sum, errors.costs)

    def check(self, shape: tuple[int, ...], classes: int) -> None:
        if shape[-1] != self.channels(classes):
            raise UserError(
                f"it takes {self.channels(classes)} channels for {classes} classes, and gets "
                f"{shape[-1]}. Give the layer before it filters=0."
            )


def squares(boxes: Array, objectness: Array, classes: Array) -> Scalars:
    deltas = {"box": boxes, "object": objectness, "class": classes}
    return {name: jnp.square(delta).sum() for name, delta in deltas.items()}


def corners(centers: Array, sizes: Array) -> Array:
    return jnp.concatenate([centers - sizes / 2, centers + sizes / 2], -1)


def objects(truth: Instances) -> tuple[Bool[Array, "g"], Float[Array, "g 4"]]:
    """Which rows are objects, and the boxes, with a harmless one in each other row."""
    real = truth.valid & ~truth.ignore & (ops.area(truth.boxes) > 0)
    return real, jnp.where(real[:, None], truth.boxes, jnp.array([0.0, 0.0, 1.0, 1.0]))


def excused(boxes: Float[Array, "n 4"], truth: Instances, threshold: float) -> Bool[Array, "n"]:
    """The predictions that find an ignore region, or lie half or more in one."""

    def claims(regions: Array, boxes: Array) -> Array:
        near = ops.pairwise_iou(regions, boxes) > threshold
        return (near | (ops.pairwise_coverage(regions, boxes) >= 0.5)).astype(jnp.float32)

    return best_pairs(truth.boxes, boxes, truth.valid & truth.ignore, claims).of_anchor > 0


def places_of(grid: Size) -> np.ndarray:
    """`[cells, 2]`: each one's column and row."""
    return np.indices(grid)[::-1].reshape(2, -1).T


def cells_of(boxes: Float[Array, "g 4"], grid: Size) -> Int[Array, "g"]:
    """The cell that holds each centre, counted row by row."""
    sides = np.array(grid[::-1])
    place = (centers_and_sizes(boxes)[0] * sides).astype(jnp.int32).clip(0, sides - 1)
    return place[:, 1] * grid[1] + place[:, 0]


def last_of_each(slots: Int[Array, "m"], valid: Bool[Array, "m"], count: int) -> Bool[Array, "m"]:
    """Of the valid rows that name one slot, the last."""
    order = jnp.arange(len(slots))
    return match_of(slots, order, valid, count)[slots] == order


def match_of(slots: Int[Array, "m"], rows: Int[Array, "m"], valid: Array, count: int) -> Array:
    """For each of `count` slots, the last of the valid rows that it is paired with."""
    return jnp.full(count, ops.NEGATIVE).at[slots].max(jnp.where(valid, rows, ops.NEGATIVE))


class Grid(NamedTuple):
    """The anchors of a map. Slots run by row, column, then anchor."""

    cells: Size
    anchors: np.ndarray  # `[a, 2]`: widths and heights.

    def boxes(self, codes: Float[Array, "n 4"]) -> Float[Array, "n 4"]:
        """From each slot's place in its cell, and the logarithm of its size over its anchor's."""
        places = places_of(self.cells)[:, None]
        codes = codes.reshape(len(places), -1, 4)
        centers = (places + codes[..., :2]) / np.array(self.cells[::-1])
        sizes = self.anchors * jnp.exp(jnp.minimum(codes[..., 2:], _MAX_LOG_SIZE))
        return corners(centers, sizes).reshape(-1, 4)

    def box_deltas(
        self, slots: Int[Array, "m"], codes: Float[Array, "m 4"], wanted: Float[Array, "m 4"]
    ) -> Float[Array, "m 4"]:
        """From the codes of those slots to those of the `wanted` boxes. Small boxes weigh more."""
        cells, own = jnp.divmod(slots, len(self.anchors))
        places, anchors = jnp.asarray(places_of(self.cells))[cells], jnp.asarray(self.anchors)[own]
        centers, sizes = centers_and_sizes(wanted)
        targets = centers * np.array(self.cells[::-1]) - places, jnp.log(sizes / anchors)
        return (2 - ops.area(wanted))[:, None] * (jnp.concatenate(targets, -1) - codes)


def multi_label_deltas(
    probabilities: Float[Array, "n k"], slots: Array, labels: Array, valid: Array
) -> Float[Array, "n k"]:
    """A slot learns the class of every object that it is given."""
    wanted = jnp.zeros_like(probabilities).at[slots, labels].max(valid.astype(jnp.float32))
    taken = jnp.zeros(len(probabilities), bool).at[slots].max(valid)
    return jnp.where(taken[:, None], wanted - probabilities, 0)
