"""`[detection]`, the head of the first YOLO (Redmon et al., 2016). A cell learns one object."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxdet import ops
from jaxdet.detectors.yolo import slots as common
from jaxdet.detectors.yolo.slots import Errors, Head, Map, Moment, Prediction, Size
from jaxdet.nets.darknet import flattened
from jaxdet.ops.boxes import centers_and_sizes
from jaxdet.parts import Count, NonNegative
from jaxdet.structs import Instances

_RANDOM_IMAGES = 64_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Detection(Head):
    side: Count = 7  # Cells across and down.
    num: Count = 1  # Boxes in a cell.
    softmax: bool = False
    sqrt: bool = False  # True: it predicts the roots of widths and heights.
    rescore: bool = False  # True: confidence learns the box's IoU, not 1.
    forced: bool = False  # True: box 1 learns objects under a tenth of the image; box 0, others.
    random: bool = False  # True: at first, a random box learns each object.
    coord_scale: NonNegative = 1.0
    object_scale: NonNegative = 1.0
    noobject_scale: NonNegative = 1.0
    class_scale: NonNegative = 1.0

    def channels(self, classes: int) -> int:
        return self.side**2 * (classes + 5 * self.num)

    def check(self, shape: tuple[int, ...], classes: int) -> None:
        super().check((math.prod(shape),), classes)

    def _blocks(self, x: Map) -> tuple[Array, Array, Array]:
        """By cell: its classes, and the confidence and the code of each of its boxes."""
        cells = self.side**2
        blocks = jnp.split(flattened(x[None])[0], x.size - cells * self.num * np.array([5, 4]))
        chances, confidence, codes = (block.reshape(cells, -1) for block in blocks)
        chances = jax.nn.softmax(chances) if self.softmax else chances
        return chances, confidence, codes.reshape(cells, -1, 4)

    @staticmethod
    def _joined(blocks: tuple[Array, Array, Array], like: Map) -> Map:
        flat = jnp.concatenate([block.ravel() for block in blocks])
        return flat.reshape(-1, *like.shape[:2]).transpose(1, 2, 0)

    @property
    def _places(self) -> np.ndarray:
        return common.places_of((self.side, self.side))

    def _boxes(self, codes: Array) -> Array:
        sizes = jnp.square(codes[..., 2:]) if self.sqrt else codes[..., 2:]
        return common.corners((self._places[:, None] + codes[..., :2]) / self.side, sizes)

    def activate(self, x: Map) -> Map:
        return self._joined(self._blocks(x), x)

    def predict(self, x: Map, size: Size, classes: int) -> Prediction:
        chances, confidence, codes = self._blocks(x)
        scores = (confidence[..., None] * chances[:, None]).reshape(-1, classes)
        return Prediction(self._boxes(codes).reshape(-1, 4), confidence.ravel(), scores)

    def priors(self, x: Map, size: Size, classes: int) -> Array:
        """It has no anchors: these are the cells."""
        cells = np.hstack([self._places, self._places + 1])
        return cells.repeat(self.num, 0) / jnp.float32(self.side)

    def _chosen(self, boxes: Array, wanted: Array, fits: Array, now: Moment) -> Array:
        """The box that learns each cell's object: the best fit or, with no overlap, the nearest."""
        apart = jnp.concatenate(centers_and_sizes(boxes - wanted[:, None]), -1)
        nearest = jnp.square(apart).sum(-1).argmin(1)
        chosen = jnp.where(fits.max(1) > 0, fits.argmax(1), nearest)
        if self.forced:
            chosen = jnp.minimum(ops.area(wanted) < 0.1, self.num - 1)
        if self.random:
            drawn = jax.random.randint(now.key, chosen.shape, 0, self.num)
            chosen = jnp.where(now.share_before(_RANDOM_IMAGES) > 0, drawn, chosen)
        return chosen

    def errors(self, x: Map, truth: Instances, size: Size, classes: int, now: Moment) -> Errors:
        (chances, confidence, codes), (real, wanted) = self._blocks(x), common.objects(truth)
        # Of the objects in a cell, the first counts.
        rows = jnp.where(real, np.arange(len(real)), len(real))
        cells = common.cells_of(wanted, (self.side, self.side))
        first = jnp.full(self.side**2, len(real)).at[cells].min(rows)
        present, first = (first < len(real))[:, None], jnp.minimum(first, len(real) - 1)
        boxes, wanted = self._boxes(codes), wanted[first]

        fits = ops.iou(boxes, wanted[:, None])
        taken = present & (self._chosen(boxes, wanted, fits, now)[:, None] == np.arange(self.num))

        centers, sizes = centers_and_sizes(wanted)
        sizes = jnp.sqrt(sizes) if self.sqrt else sizes
        targets = jnp.hstack([centers * self.side - self._places, sizes])[:, None]
        to_box = self.coord_scale * taken[..., None] * (targets - codes)
        spared = common.excused(boxes.reshape(-1, 4), truth, 0.5).reshape(taken.shape)
        to_object = jnp.where(
            taken,
            self.object_scale * ((fits if self.rescore else 1) - confidence),
            jnp.where(spared, 0, -self.noobject_scale * confidence),
        )
        labels = jax.nn.one_hot(truth.labels[first], classes)
        to_class = self.class_scale * present * (labels - chances)
        descent = self._joined((to_class, to_object, to_box), x)
        costs = common.squares(to_box, to_object, to_class)
        match = jnp.where(taken, first[:, None], ops.NEGATIVE).ravel()
        return Errors(descent, costs, taken.sum(), (fits * taken).sum(), match)
