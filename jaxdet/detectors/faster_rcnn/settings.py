"""What `config.model` holds. The defaults are those of the FPN paper (Lin et al., 2017)."""

from typing import Annotated, Any, Literal

import pydantic

from jaxdet.nets.assembly import MapNames
from jaxdet.nets.backbones import BACKBONES
from jaxdet.nets.layers import ActivationName, Style, StyleChanges
from jaxdet.nets.necks import NECKS
from jaxdet.nets.region_heads import BOX_HEADS
from jaxdet.ops.anchors import ANCHORS
from jaxdet.ops.losses import BOX_LOSSES, CLASS_LOSSES
from jaxdet.ops.matching import MATCHERS
from jaxdet.ops.pooling import POOLERS
from jaxdet.ops.sampling import MiningSettings
from jaxdet.ops.scoring import ScoreSettings
from jaxdet.ops.suppression import NMSSettings
from jaxdet.parts import Count, Fraction, NonNegative, Positive, Settings


class StageSettings(Settings):
    """How a stage learns."""

    samples: Count  # Anchors or proposals, per image.
    positive_share: Annotated[float, pydantic.Field(gt=0, le=1)]  # At most.
    box_scales: tuple[Positive, Positive, Positive, Positive]
    box_loss: Annotated[Any, BOX_LOSSES.check] = dict(name="smooth_l1", beta=1 / 9)
    box_weight: NonNegative = 1.0
    class_weight: NonNegative = 1.0
    # Losses are divided by the samples of the whole batch, or by each image's own.
    normalize: Literal["batch", "image"] = "batch"
    mining: MiningSettings = MiningSettings()  # Among the samples.

    @pydantic.model_validator(mode="after")
    def _room_for_positives(self) -> "StageSettings":
        if self.samples * self.positive_share < 1:
            raise ValueError("samples times positive_share leaves room for no positive")
        return self


class RPNSettings(StageSettings):
    channels: Count = 256
    dilation: Count = 1
    activation: ActivationName = "relu"
    two_logits: bool = False  # True: a softmax over the background and an object, as in the paper.
    samples: Count = 256
    positive_share: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.5
    box_scales: tuple[Positive, Positive, Positive, Positive] = (1.0, 1.0, 1.0, 1.0)
    inside_only: bool = False  # True: anchors that cross the image's edge teach nothing.
    # `clip` cuts those anchors to the frame. `drop` does too, but in training leaves them out.
    edge_anchors: Literal["keep", "clip", "drop"] = "keep"
    score_threshold: Fraction = 0.0
    iou_threshold: Fraction = 0.7
    train_top_k: Count = 2000  # Per map, before NMS.
    train_proposals: Count = 2000  # Per image, after it.
    test_top_k: Count = 1000
    test_proposals: Count = 1000
    grow: bool = True  # Whether those four rise to suit over 100 detections.


class ROISettings(StageSettings):
    matcher: Annotated[Any, MATCHERS.check] = dict(name="argmax", force=False)
    samples: Count = 512
    positive_share: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.25
    box_scales: tuple[Positive, Positive, Positive, Positive] = (10.0, 10.0, 5.0, 5.0)
    shared_boxes: bool = False  # True: one box serves all classes.
    class_loss: Annotated[Any, CLASS_LOSSES.check] = "softmax"
    add_truth: bool = True  # Whether the objects' own boxes join the proposals in training.
    stretch: bool = False  # True, as in the TF API: the map's corner pixels lie on the frame's.
    max_pool: tuple[Count, Count] = (1, 1)  # The size and the stride of a pooling of each crop.


class ModelSettings(Settings):
    name: str = "faster_rcnn"
    style: Style = Style()
    backbone_style: StyleChanges = {}
    backbone: Annotated[Any, BACKBONES.check] = "resnet50"
    features: MapNames = ("c2", "c3", "c4", "c5")
    neck: Annotated[Any, NECKS.check] = dict(name="fpn", extra_levels=1, extra="subsample")
    anchors: Annotated[Any, ANCHORS.check] = dict(name="multiscale", scale=8, scales_per_octave=1)
    matcher: Annotated[Any, MATCHERS.check] = dict(
        name="argmax", positive=0.7, negative=0.3, force="ties"
    )
    frame: Literal["image", "canvas"] = "image"  # A canvas has its padding too.
    rpn: RPNSettings = pydantic.Field(default_factory=RPNSettings)
    proposals_only: bool = False  # True: there is no second stage.
    pooler: Annotated[Any, POOLERS.check] = "roi_align"
    head: Annotated[Any, BOX_HEADS.check] = "mlp"
    roi: ROISettings = pydantic.Field(default_factory=ROISettings)
    scores: ScoreSettings = ScoreSettings()
    nms: NMSSettings = NMSSettings()
