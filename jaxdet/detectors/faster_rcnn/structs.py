"""What the two stages take and give."""

from typing import NamedTuple

from jaxtyping import Array, Float, Int

from jaxdet import ops
from jaxdet.structs import Instances


class Given(NamedTuple):
    """What comes with a batch of images."""

    sizes: Array
    frames: Array  # By `model.frame`: the sizes again, or that of the canvas.
    truth: Instances | None
    keys: Array  # `[b, 2]`: one for each image and stage.


class Sample(NamedTuple):
    """Anchors or proposals, positives first. Where too few qualify, the rest weigh nothing."""

    rows: Int[Array, "s"]  # Among the boxes that it was drawn from.
    boxes: Float[Array, "s 4"]
    targets: ops.Targets


class Answers(NamedTuple):
    """What a stage predicts for a sample."""

    sample: Sample
    codes: Float[Array, "b s 4"]
    logits: Float[Array, "b s ..."]


class Outputs(NamedTuple):
    regions: Instances  # The proposals or, in training, the sample of them.
    rpn: Answers | None  # This and `roi` are there when the truth is.
    codes: Float[Array, "b r k 4"] | None = None  # For each class, or one for all.
    logits: Float[Array, "b r c"] | None = None  # A column for the background comes first.
    roi: Answers | None = None
