"""Exports that run without jaxdet. Each is run, and compared with its model, before it is kept."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import jax
import numpy as np

from jaxdet.config import complete
from jaxdet.errors import UserError, suggest
from jaxdet.inference import Model
from jaxdet.interop.portable import agreement, bundle, stablehlo
from jaxdet.interop.portable.agreement import Agreement
from jaxdet.interop.portable.function import Arrays, Function

FORMATS = ("stablehlo", "onnx", "safetensors")


def _onnx() -> ModuleType:
    try:
        from jaxdet.interop.portable import onnx_file
    except ModuleNotFoundError as error:
        raise UserError(f"This format needs {error.name}: pip install 'jaxdet[onnx]'.") from error
    return onnx_file


def _run(function: Function, inputs: Arrays) -> Arrays:
    return jax.device_get(jax.jit(function)(*inputs.values()))


def _reopened(content: bytes) -> Function:
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "model.safetensors")).write_bytes(content)
        fields, variables, step = bundle.read(path)
    return Function(Model(complete(fields), variables, step))


def destinations(kind: str, path: Path) -> list[Path]:
    """Its files, given one or a folder."""
    if kind not in FORMATS:
        raise UserError(f"There is no export format '{kind}'. {suggest(kind, FORMATS)}")
    path = path / f"model.{kind}" if path.is_dir() or not path.suffix else path
    ending = path.suffix.lower()[1:]
    if ending != kind and (ending in FORMATS or kind == "safetensors"):
        raise UserError(f"--output: {path} should end in .{kind}.")
    # StableHLO has no place for metadata.
    return [path, path.with_name(f"{path.name}.json")] if kind == "stablehlo" else [path]


def checked_files(
    model: Model, kind: str, images: Sequence[np.ndarray]
) -> tuple[list[bytes], Agreement]:
    """The content for each of `destinations`, and how it fared on the images."""
    if not images:
        raise UserError("An export is compared with its model on one or more images, not none.")
    # onnxruntime has no convolution in bfloat16, and its own fast forms of the plain one.
    reference = Function(model, **(dict(dtype="float32") if kind == "onnx" else {}))
    inputs = reference.inputs(images)
    if kind == "stablehlo":
        about = json.dumps(reference.description(), indent=2) + "\n"
        files = [stablehlo.written(reference, inputs), about.encode()]
        found = stablehlo.run(files[0], inputs)
    elif kind == "onnx":
        files = [_onnx().written(Function(reference.model, tuned=False), inputs)]
        found = _onnx().run(files[0], inputs)
    else:
        files = [bundle.written(model)]
        found = _run(_reopened(files[0]), inputs)
    is_coarse = model.config.train.quantize.bits or "bfloat16" in str(reference.model.config.model)
    tolerance = agreement.COARSE if is_coarse else agreement.Tolerance()
    result = agreement.compare(_run(reference, inputs), found, tolerance)
    if not result.holds:
        raise UserError(f"The export is not written, since it differs: only {result}.")
    return files, result
