"""The weights that a `pipeline.config` starts from, and those that it freezes."""

import re
from collections.abc import Collection
from pathlib import Path

from flax import traverse_util
from ml_collections import ConfigDict

from jaxdet import detectors
from jaxdet.config import complete
from jaxdet.config_files import Overrides
from jaxdet.interop.tfod import checkpoint
from jaxdet.interop.tfod.inputs import Paths
from jaxdet.interop.tfod.names import VariablePath, foreign_names
from jaxdet.interop.tfod.pipeline import Fields
from jaxdet.tracing import abstract_variables


def read_start(config: ConfigDict, train: Fields, paths: Paths, overrides: Overrides) -> None:
    given, imagenet = overrides.get("init.checkpoint", ""), overrides.get("init.backbone")
    is_tensorflows = bool(given and checkpoint.locate(Path(given).expanduser()))
    if given and not is_tensorflows:
        kinds = train.names("fine_tune_checkpoint_type|from_detection|load_all")
        train.ignore("all of a workdir is taken (init.parts)", *kinds)
    else:
        _read_parts(config, train)
    if imagenet and not is_tensorflows:
        _suit_timm(config)
    if imagenet or "init.checkpoint" in overrides:
        train.ignore("an override names the weights to start from", "fine_tune_checkpoint")
    elif text := train.fine_tune_checkpoint:
        field = "fine_tune_checkpoint"
        config.init.checkpoint = paths.find("checkpoint", train, field, text, checkpoint.locate)


def _suit_timm(config: ConfigDict) -> None:
    """ImageNet weights from timm learnt with another scaling of the input, and other padding."""
    backbone, style = config.model.backbone, config.model.get("backbone_style", {})
    for name in {"mean", "std", "layout", "activation", "sum_activation"} & set(backbone):
        del backbone[name]
    config.model.backbone_style = {**style, "padding": "symmetric", "norm_epsilon": 1e-5}
    config.data.fill, config.init.system = (), ""


def _read_parts(config: ConfigDict, train: Fields) -> None:
    older = "detection" if train.from_detection_checkpoint else "classification"
    kind, is_ssd = train.fine_tune_checkpoint_type or older, config.model.name == "ssd"
    if train.fine_tune_checkpoint_type:
        train.ignore("fine_tune_checkpoint_type takes its place", "from_detection_checkpoint")
    if kind not in ("classification", "detection", "full"):
        raise train.refuse("fine_tune_checkpoint_type", "Give classification, detection or full.")
    if kind != "detection":
        train.ignore(f"the checkpoint's type is {kind}", "load_all_detection_checkpoint_vars")
    if kind == "classification":
        config.init.parts = ("backbone",)
    elif kind == "detection" and not train.load_all_detection_checkpoint_vars:
        has_neck = is_ssd and config.model.neck.get("widths", True)
        config.init.parts = ("backbone", "neck") if has_neck else ("backbone",)


def _patterns(chosen: Collection[VariablePath], paths: Collection[VariablePath]) -> tuple[str, ...]:
    """The fewest of jaxdet's patterns that cover just those parameters."""
    # Each takes the shortest start of its path under which nothing else lies.
    mixed = {path[:end] for path in paths if path not in chosen for end in range(len(path))}
    ends = (next(n for n in range(1, len(p) + 1) if p[:n] not in mixed) for p in chosen)
    return tuple(sorted({"/".join(path[:end]) for path, end in zip(chosen, ends, strict=True)}))


def read_frozen(config: ConfigDict, train: Fields) -> None:
    """Its regular expressions are of TensorFlow's names, in either version's spelling."""
    if not (train.freeze_variables or train.update_trainable_variables):
        return
    whole = complete(config)
    variables = abstract_variables(whole, detectors.build(whole, whole.init.classes))
    paths = traverse_util.flatten_dict(variables["params"])
    spellings = [foreign_names(whole.model, paths, keras) for keras in (False, True)]

    def matching(field: str) -> set[VariablePath]:
        found = set[VariablePath]()
        for i, pattern in enumerate(getattr(train, field)):
            try:
                search = re.compile(pattern or "(?!)").search
            except re.error as error:
                raise train.error(f"{field}[{i}]", f"is no regular expression: {error}.") from None
            own = {path for names in spellings for path, name in names.items() if search(name)}
            if pattern and not own:
                example = next(iter(spellings[0].values()))
                raise train.error(f"{field}[{i}]", f"matches no variable, such as {example}.")
            found |= own
        return found

    trained = (matching("update_trainable_variables") or set(paths)) - matching("freeze_variables")
    config.train.freeze = _patterns(set(paths) - trained, paths)
