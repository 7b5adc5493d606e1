"""`[yolo]`, the head of one scale of YOLOv3 (Redmon and Farhadi, 2018) and of YOLOv4."""

import dataclasses
import functools
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxdet import ops
from jaxdet.detectors.yolo import overlaps
from jaxdet.detectors.yolo import slots as common
from jaxdet.detectors.yolo.slots import Anchors, Errors, Grid, Head, Map, Moment, Prediction, Size
from jaxdet.errors import UserError
from jaxdet.ops.anchors import shape_ious
from jaxdet.ops.boxes import IoUKind, centers_and_sizes
from jaxdet.ops.matching import best_pairs
from jaxdet.parts import Natural, NonNegative, OneOrMany, Positive
from jaxdet.structs import Instances, Scalars

Fork = Literal["pjreddie", "alexeyab"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Yolo(Head):
    anchors: Anchors = ((0.5, 0.5),)  # Those of all the scales: widths and heights, in pixels.
    mask: Annotated[tuple[Natural, ...], OneOrMany] = ()  # Those of this scale. Empty: all.
    ignore_thresh: NonNegative = 0.5  # A box that overlaps an object by more is no negative,
    truth_thresh: NonNegative = 1.0  # and by more than this, a positive.
    scale_x_y: Positive = 1.0  # A centre can reach so many cells.
    iou_thresh: NonNegative = 1.0  # Anchors more like an object than this learn it too.
    iou_loss: Literal["mse", "iou", "giou", "diou", "ciou"] = "mse"
    iou_normalizer: NonNegative = 1.0
    obj_normalizer: NonNegative = 1.0
    max_delta: NonNegative = 0.0  # A limit on the deltas of an IoU loss. 0: none.
    # In AlexeyAB's, only a box that is sure of some class is spared, and a slot's deltas add up.
    rule: Fork = "pjreddie"

    @property
    def own(self) -> np.ndarray:
        return np.array(self.mask or range(len(self.anchors)))

    def channels(self, classes: int) -> int:
        return len(self.own) * (5 + classes)

    def check(self, shape: tuple[int, ...], classes: int) -> None:
        super().check(shape, classes)
        if self.own.max() >= len(self.anchors):
            raise UserError(
                f"its mask has {self.own.max()}, but its anchors are 0 to {len(self.anchors) - 1}."
            )

    def _shapes(self, size: Size) -> np.ndarray:
        return np.array(self.anchors, np.float32) / size[::-1]

    def _grid(self, x: Map, size: Size) -> Grid:
        return Grid((x.shape[0], x.shape[1]), self._shapes(size)[self.own])

    def _slots(self, x: Map) -> tuple[Array, Array, Array]:
        """Each slot's box, objectness and classes."""
        x = x.reshape(-1, x.shape[-1] // len(self.own))
        places = self.scale_x_y * jax.nn.sigmoid(x[:, :2]) - (self.scale_x_y - 1) / 2
        return jnp.hstack([places, x[:, 2:4]]), jax.nn.sigmoid(x[:, 4]), jax.nn.sigmoid(x[:, 5:])

    def activate(self, x: Map) -> Map:
        return jnp.column_stack(self._slots(x)).reshape(x.shape)

    def predict(self, x: Map, size: Size, classes: int) -> Prediction:
        codes, objectness, chances = self._slots(x)
        boxes = self._grid(x, size).boxes(codes)
        return Prediction(boxes, objectness, objectness[:, None] * chances)

    def errors(self, x: Map, truth: Instances, size: Size, classes: int, now: Moment) -> Errors:
        (codes, objectness, chances), grid = self._slots(x), self._grid(x, size)
        boxes, (real, wanted), count = grid.boxes(codes), common.objects(truth), len(self.own)
        best = best_pairs(wanted, boxes, real)

        # Pairs of a slot and a row: each object with each anchor of its cell, of which it takes the
        # likest of all the scales'.
        likeness = shape_ious(centers_and_sizes(wanted)[1], self._shapes(size))
        chosen = likeness.argmax(1)[:, None] == self.own
        chosen |= likeness[:, self.own] > self.iou_thresh
        slots = (count * common.cells_of(wanted, grid.cells)[:, None] + np.arange(count)).ravel()
        rows, valid = jnp.arange(len(real)).repeat(count), (chosen & real[:, None]).ravel()
        kind: IoUKind = "giou" if self.iou_loss == "giou" else "iou"
        fit, assigned = (valid * ops.iou(boxes[slots], wanted[rows], kind)).sum(), valid.sum()
        if self.truth_thresh < 1:
            found = jnp.arange(len(boxes)), best.row, best.of_anchor > self.truth_thresh
            slots, rows, valid = map(jnp.hstack, zip(found, (slots, rows, valid), strict=True))

        to_class = common.multi_label_deltas(chances, slots, truth.labels[rows], valid)
        spared = best.of_anchor > self.ignore_thresh
        if self.rule == "alexeyab":
            spared &= chances.max(1) > 0.25
        spared |= common.excused(boxes, truth, self.ignore_thresh)
        match = common.match_of(slots, rows, valid, len(boxes))
        taken = match >= 0
        to_object = self.obj_normalizer * jnp.where(taken | ~spared, taken - objectness, 0)

        if self.rule == "pjreddie":
            valid = common.last_of_each(slots, valid, len(boxes))
        own = self._box_deltas(grid, slots, codes[slots], boxes[slots], wanted[rows])
        to_box = jnp.zeros_like(codes).at[slots].add(jnp.where(valid[:, None], own, 0))
        if self.iou_thresh < 1:
            to_box /= jnp.maximum((to_class > 0).sum(1, keepdims=True), 1)
        descent = jnp.column_stack([to_box, to_object, to_class]).reshape(x.shape)
        return Errors(descent, common.squares(to_box, to_object, to_class), assigned, fit, match)

    def _box_deltas(
        self, grid: Grid, slots: Array, codes: Array, boxes: Array, wanted: Array
    ) -> Array:
        if self.iou_loss == "mse":
            return self.iou_normalizer * grid.box_deltas(slots, codes, wanted)
        ways = jax.vmap(functools.partial(overlaps.direction, kind=self.iou_loss))(boxes, wanted)
        deltas = self.iou_normalizer * ways.at[:, 2:].multiply(jnp.exp(codes[:, 2:]))
        return deltas.clip(-self.max_delta, self.max_delta) if self.max_delta else deltas

    def costs(self, errors: Errors) -> Scalars:
        costs, count = super().costs(errors), errors.pairs.sum()
        if self.iou_loss != "mse":
            costs["box"] = self.iou_normalizer * (count - errors.iou.sum()) / jnp.maximum(count, 1)
        return costs
