"""`[region]`, the head of YOLOv2 and YOLO9000 (Redmon and Farhadi, 2017)."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxdet import ops
from jaxdet.detectors.yolo import slots as common
from jaxdet.detectors.yolo.slots import Anchors, Errors, Grid, Head, Map, Moment, Prediction, Size
from jaxdet.detectors.yolo.tree import Tree
from jaxdet.errors import UserError
from jaxdet.ops.anchors import shape_ious
from jaxdet.ops.boxes import centers_and_sizes
from jaxdet.ops.matching import best_pairs
from jaxdet.ops.platforms import put
from jaxdet.parts import Fraction, Natural, NonNegative
from jaxdet.structs import Instances

_SQUASHED = np.array([True, True, False, False, True])  # x, y and objectness pass a sigmoid.
_PRIOR_IMAGES, _PRIOR_SCALE = 12_800, 0.01  # At first, every box is drawn towards its anchor.

_tree = functools.lru_cache(maxsize=4)(Tree)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Region(Head):
    anchors: Anchors = ((0.5, 0.5),)  # Widths and heights, in cells.
    softmax: bool = False
    rescore: bool = False  # True: objectness learns the box's IoU, not 1.
    bias_match: bool = False  # True: objects choose by the anchors' shapes, not the predicted ones.
    thresh: NonNegative = 0.5  # A box that overlaps an object by more is no negative.
    coord_scale: NonNegative = 1.0
    object_scale: NonNegative = 1.0
    noobject_scale: NonNegative = 1.0
    class_scale: NonNegative = 1.0
    tree: tuple[int, ...] = ()  # Each node's parent, or -1.
    map: tuple[Natural, ...] = ()  # Each class's node, where the classes are not the tree's own.
    hier_thresh: Fraction = 0.5

    def channels(self, classes: int) -> int:
        return len(self.anchors) * (5 + (len(self.tree) or classes))

    def check(self, shape: tuple[int, ...], classes: int) -> None:
        super().check(shape, classes)
        if self.map and max(self.map) >= len(self.tree):
            raise UserError(f"its map names node {max(self.map)}, which is not in its tree.")

    def _grid(self, x: Map) -> Grid:
        h, w = x.shape[:2]
        return Grid((h, w), np.array(self.anchors, np.float32) / (w, h))

    def _groups(self, width: int) -> Tree:
        """A plain softmax is a tree of roots."""
        return _tree(self.tree or (-1,) * width)

    def _nodes(self, classes: int) -> np.ndarray:
        if not self.tree or classes == len(self.tree):
            return np.arange(classes)
        if classes != len(self.map):
            raise UserError(
                f"There are {classes} classes, but the tree has {len(self.tree)} and its map "
                f"{len(self.map)}. The data, or --names, must list the classes of one of the two."
            )
        return np.array(self.map)

    def _slots(self, x: Map) -> tuple[Array, Array]:
        """The box and objectness of each slot, and its classes."""
        x = x.reshape(-1, x.shape[-1] // len(self.anchors))
        box, logits = jnp.where(_SQUASHED, jax.nn.sigmoid(x[:, :5]), x[:, :5]), x[:, 5:]
        if self.softmax or self.tree:
            return box, self._groups(logits.shape[1]).softmax(logits)
        return box, jax.nn.sigmoid(logits)

    def activate(self, x: Map) -> Map:
        return jnp.concatenate(self._slots(x), -1).reshape(x.shape)

    def predict(self, x: Map, size: Size, classes: int) -> Prediction:
        box, chances = self._slots(x)
        if self.tree:
            tree = self._groups(classes)
            chances = tree.absolute(chances)
            if classes == len(self.tree):
                chances = jax.nn.one_hot(tree.descend(chances, self.hier_thresh), classes)
            else:
                chances = chances[:, self._nodes(classes)]
        return Prediction(self._grid(x).boxes(box[:, :4]), box[:, 4], box[:, 4:] * chances)

    def errors(self, x: Map, truth: Instances, size: Size, classes: int, now: Moment) -> Errors:
        (box, chances), grid, count = self._slots(x), self._grid(x), len(self.anchors)
        codes, objectness, boxes = box[:, :4], box[:, 4], grid.boxes(box[:, :4])
        (real, wanted), tree = common.objects(truth), self._groups(chances.shape[1])
        nodes = jnp.asarray(self._nodes(classes))[truth.labels]

        # Each object takes the slot of its cell that is most like it in shape.
        choices = count * common.cells_of(wanted, grid.cells)[:, None] + np.arange(count)
        shapes = grid.anchors if self.bias_match else centers_and_sizes(boxes[choices])[1]
        likeness = shape_ious(centers_and_sizes(wanted)[1], shapes)
        slots = choices[:, 0] + likeness.argmax(1)
        fit = ops.iou(boxes[slots], wanted)
        match = common.match_of(slots, jnp.arange(len(real)), real, len(boxes))
        kept = jnp.where(common.last_of_each(slots, real, len(boxes)), slots, len(boxes))

        # Every slot gets a negative's deltas, and then those with an object get their own.
        prior = _PRIOR_SCALE * now.share_before(_PRIOR_IMAGES)
        to_box = prior * (np.array([0.5, 0.5, 0, 0]) - codes)
        own = self.coord_scale * grid.box_deltas(slots, codes[slots], wanted)
        to_box = put(to_box, kept, own)
        spared = best_pairs(wanted, boxes, real).of_anchor > self.thresh
        spared |= common.excused(boxes, truth, self.thresh)
        own = self.object_scale * ((fit if self.rescore else 1) - objectness[slots])
        to_object = jnp.where(spared, 0, -self.noobject_scale * objectness)
        to_object = put(to_object, kept, own)

        taught = real
        if self.tree:
            # An image whose only labels are ignore regions has classes, and no boxes. Each is
            # learnt by the slot that is surest of it.
            named = truth.valid & truth.ignore & (truth.labels >= 0) & ~real.any()
            surest = (objectness[:, None] * tree.absolute(chances)[:, nodes]).argmax(0)
            slots, taught = jnp.where(named, surest, slots), real | named
            others = -self.noobject_scale * objectness
            others = put(others, jnp.where(named, slots, len(boxes)), 0)
            to_object = jnp.where(named.any(), others, to_object)
            to_box = jnp.where(named.any(), 0, to_box)
        teach = tree.deltas if self.softmax or self.tree else common.multi_label_deltas
        to_class = self.class_scale * teach(chances, slots, nodes, taught)

        slopes = jnp.where(_SQUASHED, box * (1 - box), 1)
        descent = jnp.column_stack([jnp.column_stack([to_box, to_object]) * slopes, to_class])
        costs = common.squares(to_box, to_object, to_class)
        return Errors(descent.reshape(x.shape), costs, real.sum(), (fit * real).sum(), match)
