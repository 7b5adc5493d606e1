"""`train_config`, `eval_config` and `graph_rewriter`."""

from ml_collections import ConfigDict

from jaxdet.interop.tfod.layers import Section
from jaxdet.interop.tfod.pipeline import Fields

_PROTOCOLS = {
    "coco_detection_metrics": "coco",
    "coco_mask_metrics": "coco",  # Masks are scored whenever the model predicts them.
    "pascal_voc_detection_metrics": "voc",
    "pascal_voc_metrics": "voc",
    "weighted_pascal_voc_detection_metrics": "voc_weighted",
    "weighted_pascal_voc_metrics": "voc_weighted",
}


def _curve(section: Fields) -> tuple[float, Section]:
    """The peak rate, and `optimizer.curve`."""
    kinds = "constant", "exponential_decay", "manual_step", "cosine_decay"
    kind, x = section.choice(*(f"{kind}_learning_rate" for kind in kinds))
    if kind == "constant_learning_rate":
        return x.learning_rate, dict(kind="constant")
    if kind == "cosine_decay_learning_rate":
        peak = x.learning_rate_base
        if x.warmup_steps and x.warmup_learning_rate > peak:
            raise x.error("warmup_learning_rate", "is above learning_rate_base.")
        if x.warmup_steps > x.total_steps:
            raise x.error("warmup_steps", "is above total_steps.")
        return peak, dict(
            kind="cosine",
            warmup_steps=x.warmup_steps,
            warmup_factor=x.warmup_learning_rate / (peak or 1),
            hold_steps=x.hold_base_rate_steps,
            total_steps=x.total_steps,
        )
    first = x.initial_learning_rate
    if kind == "exponential_decay_learning_rate":
        return first, dict(
            kind="exponential",
            warmup_steps=x.burnin_steps,
            warmup_factor=(x.burnin_learning_rate or first) / (first or 1),
            decay_steps=x.decay_steps,
            decay_factor=x.decay_factor,
            staircase=x.staircase,
            floor=x.min_learning_rate / (first or 1),
        )
    steps, rates = [0], [first]
    for entry in x.schedule:
        if entry.step < steps[-1] + (len(steps) > 1):  # Older files do restate the rate of step 0.
            raise entry.error("step", "should be above the step before it.")
        steps, rates = [*steps, entry.step], [*rates, entry.learning_rate]
    peak = max(rates)
    factors = tuple(rate / (peak or 1) for rate in rates)
    warmup = steps[1] if x.warmup and x.schedule else 0
    return peak, dict(
        kind="manual",
        boundaries=tuple(steps),
        factors=factors,
        warmup_steps=warmup,
        warmup_factor=factors[0],
    )


def _read_optimizer(config: ConfigDict, section: Fields) -> None:
    """TF1's rules, in which each field does what it was meant for."""
    kind, x = section.choice("momentum_optimizer", "rms_prop_optimizer", "adam_optimizer")
    optimizer = config.optimizer
    optimizer.learning_rate, optimizer.curve = _curve(x.learning_rate)
    optimizer.update(schedule="tfod", weight_decay=0.0, clip_norm=0.0)
    if kind == "adam_optimizer":
        optimizer.update(name="tf_adam", epsilon=x.epsilon)
    else:
        optimizer.update(name="sgd", momentum=x.momentum_optimizer_value)
    if kind == "rms_prop_optimizer":
        optimizer.update(name="tf_rmsprop", square_decay=x.decay, epsilon=x.epsilon)
    if section.use_moving_average:
        config.train.ema = section.moving_average_decay
    else:
        section.ignore("use_moving_average is off", "moving_average_decay")


def read_training(config: ConfigDict, train: Fields) -> None:
    config.train.update(batch_size=train.batch_size, steps=train.num_steps, norm_warmup=True)
    if train.has("optimizer"):  # A file for inference alone may have none.
        _read_optimizer(config, train.optimizer)
    config.optimizer.clip_norm = max(train.gradient_clipping_by_norm, 0)
    for kind in ("l1", "l2"):
        rules = list(config.train[kind]) if train.add_regularization_loss else []
        while rules and not rules[-1][1]:
            rules.pop()
        config.train[kind] = tuple(rules)


def read_bias_multiplier(config: ConfigDict, train: Fields) -> None:
    if factor := train.bias_grad_multiplier:
        if config.optimizer.name != "sgd":
            raise train.refuse("bias_grad_multiplier", "It is for the momentum optimiser.")
        config.optimizer.multipliers = (("*norm*/bias", 1.0), ("*bias", factor))


def read_epochs(config: ConfigDict, reader: Fields) -> None:
    if reader.num_epochs and config.train.steps:
        raise reader.error("num_epochs", "and train_config.num_steps both end the run. Keep one.")
    if reader.num_epochs:
        config.train.update(epochs=reader.num_epochs, min_steps=1)


def read_metrics(config: ConfigDict, section: Fields) -> None:
    for i, name in enumerate(section.metrics_set):
        if name not in _PROTOCOLS:
            choices = ", ".join(name for name in _PROTOCOLS if "voc_metrics" not in name)
            raise section.error(f"metrics_set[{i}]", f"is '{name}'. Supported are: {choices}.")
        if "mask" in name and config.model.name != "mask_rcnn":
            raise section.error(f"metrics_set[{i}]", "scores masks, and the model predicts none.")
    if protocols := tuple(dict.fromkeys(map(_PROTOCOLS.get, section.metrics_set))):
        config.eval.protocols = protocols


def read_evaluation(config: ConfigDict, section: Fields) -> None:
    if section.use_moving_averages and not config.train.ema:
        raise section.error("use_moving_averages", "needs the optimiser's use_moving_average.")
    config.eval.update(
        batch_size=section.batch_size,
        averaged=section.use_moving_averages or not config.train.ema,
        max_images=section.num_examples if section.has("num_examples") else 0,
        drawn=section.num_visualizations,
        drawn_boxes=section.max_num_boxes_to_visualize,
        threshold=section.min_score_threshold,
        beside_truth=True,
    )


def read_rewriter(config: ConfigDict, rewriter: Fields) -> None:
    section = rewriter.quantization
    for name in ("weight_bits", "activation_bits"):
        if getattr(section, name) != 8:
            raise section.refuse(name, "Give 8, as TensorFlow requires.")
    config.train.quantize = dict(bits=8, delay=section.delay, per_channel=False)
