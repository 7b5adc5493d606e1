"""Object detection in JAX: `open_dataset`, `train`, `load` and `ops`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxdet import ops
    from jaxdet.api import load, load_config, train
    from jaxdet.config import default_config
    from jaxdet.data.splits import open_dataset
    from jaxdet.errors import UserError
    from jaxdet.inference import Model
    from jaxdet.structs import Batch, Detector, Instances

__version__ = "0.5.0"
__all__ = [
    "Batch",
    "Detector",
    "Instances",
    "Model",
    "UserError",
    "default_config",
    "load",
    "load_config",
    "open_dataset",
    "ops",
    "train",
]

# Names load on first use, so that `jaxdet.ops` does not wait for Orbax and Grain to import.
_HOMES = {
    "Batch": "structs",
    "Detector": "structs",
    "Instances": "structs",
    "Model": "inference",
    "UserError": "errors",
    "default_config": "config",
    "load": "api",
    "load_config": "api",
    "open_dataset": "data.splits",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("jaxdet.ops")
    if name in _HOMES:
        return getattr(importlib.import_module(f"jaxdet.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'jaxdet' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
