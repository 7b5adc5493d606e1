"""A whole model in one safetensors file: its variables by name, and its config as metadata."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors
import safetensors.numpy
from flax import traverse_util

from jaxdet.config import as_plain
from jaxdet.errors import UserError
from jaxdet.inference import Model
from jaxdet.structs import Variables
from jaxdet.transfer import Weights, mean_weights

FORMAT_VERSION = 1

# They name files on the machine that it was trained on, and an export is for handing on.
_PRIVATE = {
    "data": dict(path="", files=(), join=(), image_root="", label_map="", fingerprint=""),
    "init": dict(backbone="", checkpoint="", names=""),
}


class Bundle(NamedTuple):
    fields: dict[str, Any]  # As plain data: nothing that they name is imported.
    variables: Variables
    step: int

    def weights(self, origin: Path) -> Weights:
        return Weights(str(origin), self.variables, self.fields["data"]["class_names"])


def written(model: Model) -> bytes:
    fields = as_plain(model.config)
    fields |= {section: fields[section] | blank for section, blank in _PRIVATE.items()}
    about = dict(
        jaxdet_format=FORMAT_VERSION, class_names=model.class_names, step=model.step, config=fields
    )
    arrays = traverse_util.flatten_dict(jax.device_get(model.variables), sep="/")
    return safetensors.numpy.save(
        {name: np.array(x, order="C") for name, x in arrays.items()},
        {key: json.dumps(value) for key, value in about.items()},
    )


def is_bundle(path: Path) -> bool:
    """Other safetensors files hold PyTorch's state dicts."""
    if not path.is_file() or path.suffix.lower() != ".safetensors":
        return False
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return "jaxdet_format" in (file.metadata() or {})
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged, or is not a safetensors file: {error}.") from error


def read(path: Path) -> Bundle:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            about = file.metadata()
            if (version := int(about["jaxdet_format"])) > FORMAT_VERSION:
                raise UserError(
                    f"{path} has export format {version}, and this jaxdet reads up to "
                    f"{FORMAT_VERSION}. Upgrade jaxdet."
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        variables = {"params": {}} | traverse_util.unflatten_dict(arrays, sep="/")
        return Bundle(as_plain(json.loads(about["config"])), variables, int(about["step"]))
    except UserError:
        raise
    except (KeyError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged: its metadata is not as jaxdet wrote it.") from error


def mean(paths: Sequence[Path]) -> Bundle:
    """With the first one's config and step."""
    bundles = [read(path) for path in paths]
    weights = mean_weights([*map(Bundle.weights, bundles, paths)])
    return bundles[0]._replace(variables=weights.variables)
