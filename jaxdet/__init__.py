"""Object detection in JAX: `train`, `sweep`, `load`, `analyse`, `report`, `export` and more."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxdet.version import __version__ as __version__

if TYPE_CHECKING:
    from jaxdet import ops, probe, sweeps
    from jaxdet.analysis import analyse
    from jaxdet.api import export, load, load_config, train
    from jaxdet.cluster import join_hosts
    from jaxdet.config import default_config
    from jaxdet.data.splits import open_dataset
    from jaxdet.errors import UserError
    from jaxdet.inference import Model
    from jaxdet.reports import report
    from jaxdet.structs import Batch, Detector, Instances
    from jaxdet.sweeps.running import sweep

__all__ = [
    "Batch",
    "Detector",
    "Instances",
    "Model",
    "UserError",
    "analyse",
    "default_config",
    "export",
    "join_hosts",
    "load",
    "load_config",
    "open_dataset",
    "ops",
    "probe",
    "report",
    "sweep",
    "sweeps",
    "train",
]

# Names load on first use, so that `jaxdet.ops` does not wait for Orbax and Grain to import.
_HOMES = {
    "Batch": "structs",
    "Detector": "structs",
    "Instances": "structs",
    "Model": "inference",
    "UserError": "errors",
    "analyse": "analysis",
    "default_config": "config",
    "export": "api",
    "join_hosts": "cluster",
    "load": "api",
    "load_config": "api",
    "open_dataset": "data.splits",
    "report": "reports",
    "sweep": "sweeps.running",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    if name in ("ops", "probe", "sweeps"):
        return importlib.import_module(f"jaxdet.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"jaxdet.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'jaxdet' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
