"""The boxes that a stage learns from, and its loss on them. Both stages share these rules."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float
from ml_collections import ConfigDict

from jaxdet import ops
from jaxdet.detectors.faster_rcnn.structs import Answers, Sample
from jaxdet.ops.losses import box_losses
from jaxdet.ops.matching import MATCHERS
from jaxdet.ops.sampling import MiningSettings
from jaxdet.structs import Instances, Scalars


@jax.vmap
def take_rows(values: Array, rows: Array) -> Array:
    """Each image's own rows of a batch."""
    return values[rows]


def draw(
    key: Array,
    boxes: Float[Array, "n 4"],
    usable: Bool[Array, "n"],
    truth: Instances,
    *,
    matcher: ConfigDict,
    stage: ConfigDict,
) -> Sample:
    boxes = jnp.where(usable[:, None], boxes, 0)  # Empty, so that no object is forced on them.
    targets = ops.assign_targets(boxes, truth, matcher=MATCHERS.bind(matcher))
    match = jnp.where(usable, targets.match, ops.IGNORED)
    rows, valid = ops.balanced_sample(
        key, match, count=stage.samples, positive_share=stage.positive_share
    )
    boxes, targets = jax.tree.map(lambda x: x[rows], (boxes, targets))
    targets = targets._replace(
        class_weights=valid * targets.class_weights, box_weights=valid * targets.box_weights
    )
    return Sample(rows, boxes, targets)


def stage_loss(
    answers: Answers, class_losses: Float[Array, "b s"], stage: ConfigDict
) -> tuple[Scalars, Scalars]:
    """Both terms are means over the sampled boxes, negatives included."""
    _, boxes, targets = answers.sample
    losses = box_losses(stage.box_loss, answers.codes, boxes, targets.boxes, stage.box_scales)
    losses *= stage.box_weight * targets.box_weights
    class_losses *= stage.class_weight * targets.class_weights
    chosen = MiningSettings(**stage.mining).chosen(class_losses, losses, targets.match, boxes)
    axis = 1 if stage.normalize == "image" else None
    count = jnp.maximum(targets.class_weights.sum(axis), 1)
    terms = {
        name: ((chosen * values).sum(axis) / count).mean()
        for name, values in {"class": class_losses, "box": losses}.items()
    }
    return terms, {"positives": targets.box_weights.sum() / len(boxes)}
