"""Detectors, a module each. A module has `build(config, num_classes) -> Detector`.

It may also have:

- `ModelSettings`, the schema of its `config.model`, and `LEAST_SIDE`, that of `data.size`;
- `anchor_grids(config)`, with which `check` tries `model.anchors` and `model.matcher` on the data;
- `matches(config, outputs, truth)`: for one image, what its loss assigns to objects, and each one's
  row of the truth. `probe.matches` draws them, and needs no such hook beside `anchor_grids`;
- `prepare(config, variables)`: variables that give the same outputs faster, in evaluation mode;
- `has_class_columns(config)`: False where fine-tuning cannot keep its classes by name.
"""

import importlib
import pkgutil
from types import ModuleType

from ml_collections import ConfigDict

from jaxdet.errors import UserError, suggest
from jaxdet.nets.freezing import with_frozen_norms
from jaxdet.nets.quantization import with_quantization
from jaxdet.nets.rules import with_initializers, with_penalties
from jaxdet.structs import Detector
from jaxdet.user_code import import_named, is_import_path


def builtin_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def find(name: str) -> ModuleType:
    """A built-in detector's module, or the user's own by its import path."""
    if name in builtin_names():
        return importlib.import_module(f"{__name__}.{name}")
    if not is_import_path(name):
        raise UserError(
            f"model.name: '{name}' is unknown. {suggest(name, builtin_names())} "
            "Name your own module as 'package.module' or 'module:'."
        )
    module = import_named(name)
    if not hasattr(module, "build"):
        raise UserError(f"model.name: '{name}' has no build(config, num_classes).")
    return module


def build(config: ConfigDict, num_classes: int) -> Detector:
    """With what any config may add to any detector."""
    detector = find(config.model.name).build(config, num_classes)
    detector = with_penalties(with_initializers(detector, config.init.rules), config.train)
    return with_quantization(with_frozen_norms(detector, config.train), config)
