"""The defaults that every config starts from, and what each field may hold."""

import json
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from ml_collections import ConfigDict

from jaxdet import detectors
from jaxdet.data.augment import AUGMENTATIONS
from jaxdet.data.masks import SIDE
from jaxdet.data.options import SourceOptions
from jaxdet.data.pasting import PasteRule
from jaxdet.data.placement import Resample, ResizeMode
from jaxdet.errors import UserError, suggest
from jaxdet.evaluation import ProtocolName
from jaxdet.nets.rules import INITIALIZERS
from jaxdet.parts import (
    Count,
    Decay,
    Factors,
    Fraction,
    Names,
    Natural,
    NonNegative,
    OneOrMany,
    PathText,
    Positive,
    Settings,
    as_tuple,
    explain,
)


def _as_size(value: Any) -> Any:
    sides = tuple(as_tuple(value))
    if len(sides) > 2:
        raise ValueError("give a height and a width, or one number for a square")
    return 2 * sides if len(sides) == 1 else sides


def _zero_or_from(least: int, meaning: str) -> pydantic.AfterValidator:
    def check(number: int) -> int:
        if 0 < number < least:
            raise ValueError(f"give {least} or more, or 0 {meaning}")
        return number

    return pydantic.AfterValidator(check)


def _as_range(ends: tuple[float, ...]) -> tuple[float, ...]:
    if ends and (len(ends) != 2 or ends[0] > ends[1]):
        raise ValueError("give the least and the greatest, or nothing")
    return ends


Extent = Annotated[int, pydantic.Field(ge=1, le=16_384)]
Side = Annotated[Extent, pydantic.Field(ge=32)]
Factor = Annotated[Positive, pydantic.Field(le=8)]
Range = pydantic.AfterValidator(_as_range)


class MultiscaleSettings(Settings):
    """Training at other sizes than `data.size`, in multiples of 32. Off, without a range."""

    factors: Annotated[tuple[Factor, ...], Range, OneOrMany] = ()
    sides: Annotated[tuple[Side, ...], Range, OneOrMany] = ()  # Of squares. They replace `factors`.
    every: Count = 10  # Steps between draws.
    final: Literal["size", "largest"] = "size"  # What the run ends at,
    final_steps: Natural = 0  # for so many steps,
    final_share: Fraction = 0.0  # or for this share of the run, if that is more.


class DataSettings(SourceOptions):
    train_split: str = "train"
    eval_splits: Names = ()  # Empty: the validation split.
    holdout: Annotated[float, pydantic.Field(gt=0, lt=1)] = 0.1  # Held out if it has none.
    repeat_threshold: Fraction = 0.0  # Images of classes in a smaller share of images come oftener.
    size: Annotated[tuple[Extent, ...], pydantic.BeforeValidator(_as_size)] = ()  # Height, width.
    max_side: Side = 384  # Without a size: that of the median image, shrunk to fit this.
    multiscale: MultiscaleSettings = MultiscaleSettings()
    resize: ResizeMode = "stretch"
    # Padded lengths, for `shorter_side`. 0: a square.
    buckets: Annotated[int, pydantic.Field(ge=0, le=8)] = 3
    resample: Resample = "opencv"
    fill: Annotated[tuple[float, float, float] | tuple[()], OneOrMany] = ()  # The padding's colour.
    augment: Annotated[tuple[Annotated[Any, AUGMENTATIONS.check], ...], OneOrMany] = ("flip",)
    masks: bool = False  # Whether batches carry instance masks.
    mask_side: Annotated[int, pydantic.Field(ge=8, le=512)] = SIDE  # Of their squares.
    paste: PasteRule = "exact"  # How a predicted mask is laid over its box.
    workers: Natural = 0  # Loader threads. 0: half the cores, up to 16.
    timeout: Positive = 600.0  # Seconds without a batch, after which the loader counts as stuck.
    allow_edits: bool = False  # True: a run resumes though labels or image files were edited.
    cache_mb: Natural = 512  # A training split that fits in this is decoded only once.
    # These are filled in from the data.
    class_names: tuple[str, ...] = ()
    class_ids: tuple[int | str, ...] = ()  # The files' own, where they have them.
    max_objects: Natural = 0  # In one image.
    fingerprint: str = ""


class QuantizeSettings(Settings):
    bits: Literal[0, 2, 3, 4, 5, 6, 7, 8] = 0  # 0: off.
    delay: Natural = 0  # Steps in floating point, before the rounding starts.
    per_channel: bool = True  # False: a kernel has one range, once its batch norm is folded in.


class TrainSettings(Settings):
    steps: Natural = 0  # 0: `epochs` passes over the data, and at least `min_steps`.
    epochs: Positive = 20.0
    min_steps: Count = 1200
    batch_size: Count = 8
    accumulate: Count = 1  # The batch passes through the network in this many parts.
    fsdp: bool = False  # True: each device holds a part of the weights and the optimiser's state.
    deterministic: bool = False  # True: a GPU repeats its results bit for bit, as a CPU does.
    freeze: Names = ()  # Patterns of variables that stay as they start.
    frozen_norm: bool = False  # True: so does every batch norm.
    norm_warmup: bool = False  # True: batch norm's momentum ramps up, as that of `ema` does.
    norm_splits: Count = 1  # Batch norm takes its statistics in so many parts of the batch.
    ema: Decay = 0.0  # Above 0, a moving average of the variables is what is scored and loaded.
    l1: Factors = ()  # Weights of penalties in the loss, by pattern.
    l2: Factors = ()
    quantize: QuantizeSettings = QuantizeSettings()
    patience: Natural = 0  # Above 0: stop after so many evaluations in a row with no better score.
    min_gain: NonNegative = 0.0  # By which a score must rise to count as better there.
    log_every: Count = 50
    histograms_every: Natural = 0  # Of weights and gradients, in TensorBoard. 0: none.
    profile: bool = False  # True: a few steps are traced by JAX's profiler.
    checkpoint_every: Count = 500
    keep: Annotated[int, pydantic.Field(ge=2)] = 2
    keep_every: Natural = 0
    seen: Annotated[Natural, pydantic.Field(lt=2**63)] = 0  # Darknet's image counter, at step 0.
    gpus: Count = 1  # The iterations of Darknet's that an update stands for.


class PolicySettings(Settings):
    """The schedule `darknet`, by the keys of a cfg's `[net]`."""

    kind: Literal["constant", "steps", "step", "exp", "poly", "sigmoid", "random", "sgdr"] = (
        "constant"
    )
    burn_in: Natural = 0
    power: NonNegative = 4.0
    steps: Annotated[tuple[int, ...], OneOrMany] = ()
    scales: Annotated[tuple[NonNegative, ...], OneOrMany] = ()
    step: Count = 1
    scale: NonNegative = 1.0
    gamma: float = 1.0
    sgdr_cycle: Natural = 0  # 0: the whole run.
    sgdr_mult: Count = 2
    floor: NonNegative = 0.0  # Where a cycle ends, as a share of the peak.


class CurveSettings(Settings):
    """The schedule `tfod`. Steps are absolute, and rates are shares of the peak."""

    kind: Literal["constant", "exponential", "manual", "cosine"] = "constant"
    warmup_steps: Natural = 0  # `exponential` holds `warmup_factor`; the others rise from it.
    warmup_factor: NonNegative = 0.0
    hold_steps: Natural = 0  # At the peak, before `cosine` falls.
    total_steps: Natural = 0  # Where that reaches 0. 0: `train.steps`.
    decay_steps: Count = 1
    decay_factor: NonNegative = 1.0
    staircase: bool = True
    floor: NonNegative = 0.0
    boundaries: Annotated[tuple[Natural, ...], OneOrMany] = ()  # Of `manual`,
    factors: Annotated[tuple[NonNegative, ...], OneOrMany] = ()  # and its rates from each one on.


class OptimizerSettings(Settings):
    name: Literal["adamw", "adam", "muon", "sgd", "rmsprop", "tf_adam", "tf_rmsprop"] = "adamw"
    learning_rate: NonNegative = 1e-3
    multipliers: Factors = ()  # Of the rate, by pattern. The first that matches counts.
    momentum: Decay = 0.9  # Adam's first beta.
    square_decay: Decay = 0.999  # Adam's second beta; RMSProp's decay.
    epsilon: Positive = 1e-8
    weight_decay: NonNegative = 0.05  # On kernels. Decoupled in AdamW; L2 in the others.
    clip_norm: NonNegative = 10.0  # 0: no clipping.
    schedule: Literal["cosine", "linear", "steps", "constant", "darknet", "tfod"] = "cosine"
    policy: PolicySettings = PolicySettings()
    curve: CurveSettings = CurveSettings()
    warmup: Decay = 0.05  # This and `drops` are shares of `train.steps`.
    final_factor: Fraction = 0.0  # Where `cosine` and `linear` end, as a share of the peak.
    drops: Annotated[tuple[Fraction, ...], OneOrMany] = (2 / 3, 8 / 9)  # Of `steps`.
    drop_factor: Fraction = 0.1


class EvalSettings(Settings):
    every: Natural = 0  # 0: every tenth of the run, and no more often than every 500 steps.
    batch_size: Count = 8
    pad_to: Natural = 0  # Above 0: `shorter_side` pads to multiples of this, not to its buckets.
    protocols: Annotated[tuple[ProtocolName, ...], pydantic.Field(min_length=1), OneOrMany] = (
        "coco",
    )
    voc_iou: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.5
    # Per image and class, in COCO's protocol. 0: 100, or more if the split's images hold more.
    max_detections: Annotated[Natural, _zero_or_from(100, "to follow the data")] = 0
    # The longer side of the tiles that cover an image. 0: those that it trains on, if any.
    tile: Annotated[Natural, _zero_or_from(32, "for whole images")] | Literal["native"] = 0
    tile_overlap: Annotated[float, pydantic.Field(ge=0, le=0.9)] = 0.25  # At least.
    flip: bool = False  # True: detections are averaged with those of the mirrored image,
    scales: Annotated[tuple[Factor, ...], OneOrMany] = ()  # and over these multiples of the size.
    averaged: bool = True  # False: the raw variables are scored and loaded, despite `train.ema`.
    stride: Count = 1  # Of a split, only every so many images are scored,
    max_images: Natural = 0  # and of those only the first so many. 0: all.
    train_sample: Natural = 0  # So many training images are scored too, as `train_sample`.
    keep_best: bool = True  # By the first protocol's AP on the first split.
    drawn: Natural = 4  # Images of each split that go to TensorBoard.
    drawn_boxes: Natural = 0  # The most detections in each. 0: all.
    beside_truth: bool = False  # True: each has a copy with the ground truth to its right.
    threshold: Fraction = 0.3  # The lowest score that is drawn there, and that `predict` keeps.


class InitSettings(Settings):
    backbone: PathText = ""  # ImageNet weights: a name on huggingface.co, or a safetensors file.
    checkpoint: PathText = ""  # A workdir or a file of weights to start from, at step 0.
    parts: Names = ()  # Patterns of the variables that it gives. Empty: all that fit.
    names: PathText = ""  # A text file that names the classes of such a file, one a line.
    classes: Natural = 0  # How many a foreign config states. 0: as many as the file has.
    system: Literal["", "tf1", "tf2"] = ""  # The TF API whose network this is, if any.
    keep_counter: bool = False  # True: go on from a Darknet file's place in the schedule.
    rules: Annotated[tuple[Annotated[Any, INITIALIZERS.check], ...], OneOrMany] = ()


def _complete_model(model: Any) -> dict[str, Any]:
    if not isinstance(model, Mapping) or not isinstance(model.get("name"), str):
        raise ValueError("needs a name, such as 'ssd'")
    schema = getattr(detectors.find(model["name"]), "ModelSettings", None)
    return schema(**model).model_dump() if schema else dict(model)


class Schema(Settings):
    seed: Annotated[int, pydantic.Field(ge=0, lt=2**32)] = 0
    model: Annotated[Any, pydantic.BeforeValidator(_complete_model)] = pydantic.Field(
        default={"name": "ssd"}
    )
    data: DataSettings = pydantic.Field(default_factory=DataSettings)
    train: TrainSettings = pydantic.Field(default_factory=TrainSettings)
    optimizer: OptimizerSettings = pydantic.Field(default_factory=OptimizerSettings)
    eval: EvalSettings = pydantic.Field(default_factory=EvalSettings)
    init: InitSettings = pydantic.Field(default_factory=InitSettings)

    @pydantic.model_validator(mode="after")
    def _large_enough(self) -> Self:
        least = getattr(detectors.find(self.model["name"]), "LEAST_SIDE", 32)
        if min(self.data.size, default=least) < least:
            raise ValueError(f"data.size is {self.data.size}. Its sides should be {least} or more.")
        return self


def as_plain(value: Any) -> Any:
    """A deep copy in dictionaries and tuples."""
    if isinstance(value, ConfigDict | Mapping):
        return {key: as_plain(item) for key, item in value.items()}
    return tuple(map(as_plain, value)) if isinstance(value, tuple | list) else value


def complete(config: ConfigDict | Mapping[str, Any]) -> ConfigDict:
    """A checked and locked copy of a config, with every field that it leaves out filled in."""
    try:
        fields = as_plain(Schema.model_validate(as_plain(config)).model_dump())
        json.dumps(fields)
    except pydantic.ValidationError as error:
        raise UserError(explain(error, "config")) from None
    except TypeError as error:
        raise UserError(f"A config holds only plain data: {error}.") from None
    # Types are checked here, on every use; ConfigDict's own check would refuse `size = 512`.
    return ConfigDict(fields, type_safe=False).lock()


def uses_average(config: ConfigDict | Mapping[str, Any]) -> bool:
    """Whether the moving average is what is scored and loaded. An older run's fields will do."""
    return config["train"]["ema"] > 0 and config["eval"].get("averaged", True)


def protocols_of(config: ConfigDict | Mapping[str, Any]) -> tuple[ProtocolName, ...]:
    """Those that it is scored by. Proposals have no class, so only recall applies to them."""
    return ("proposals",) if config["model"].get("proposals_only") else config["eval"]["protocols"]


def default_config() -> ConfigDict:
    """The start of a config file. `config.model` holds only a name, and takes any field."""
    config = complete({}).unlock()
    config.model = ConfigDict({"name": "ssd"}, type_safe=False)
    return config


def with_variant(name: str, *variants: Callable[[ConfigDict], None]) -> ConfigDict:
    """The defaults, as changed by the function of that name."""
    by_name = {variant.__name__: variant for variant in variants}
    if name not in by_name:
        raise UserError(f"there is no variant '{name}'. {suggest(name, by_name)}")
    config = default_config()
    by_name[name](config)
    return complete(config)
