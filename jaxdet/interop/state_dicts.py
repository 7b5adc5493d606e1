"""PyTorch's state dicts, from safetensors or, with the extra `torch`, from its own files."""

import argparse
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jaxdet.errors import UserError
from jaxdet.interop.files import existing

PICKLED = (".pth", ".pt", ".bin", ".ckpt")
SUFFIXES = (".safetensors", *PICKLED)

# What `DistributedDataParallel`, `torch.compile` and a Lightning module put before every name.
_WRAPPERS = ("module", "_orig_mod", "model")


def read_state_dict(path: Path) -> dict[str, np.ndarray]:
    """Every array as float32."""
    if (suffix := existing(path).suffix.lower()) not in SUFFIXES:
        raise UserError(f"{path} is not a file of weights. Those end in {', '.join(SUFFIXES)}.")
    arrays = _unpickled(path) if suffix in PICKLED else _safetensors(path)
    while arrays and any(all(name.startswith(f"{w}.") for name in arrays) for w in _WRAPPERS):
        arrays = {name.partition(".")[2]: array for name, array in arrays.items()}
    arrays = {name: array.astype(np.float32, copy=False) for name, array in arrays.items()}
    if broken := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
        raise UserError(f"{path}: {broken[0]} is not finite. These weights have diverged.")
    return arrays


def _safetensors(path: Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged, or is not a safetensors file: {error}.") from error


def _unpickled(path: Path) -> dict[str, np.ndarray]:
    try:
        import torch
    except ImportError as error:
        raise UserError(
            f"Reading {path.name} needs PyTorch: pip install 'jaxdet[torch]'.\nOr, where you have "
            "it, save a file that needs none: safetensors.torch.save_file(model.state_dict(), "
            "'weights.safetensors')."
        ) from error
    try:
        # torchvision's training script stores its flags beside the weights.
        with torch.serialization.safe_globals([argparse.Namespace]):
            content: Any = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is damaged, or holds Python objects, which could run code and are not opened."
            "\nSave the weights alone: torch.save(model.state_dict(), ...)."
        ) from error
    except Exception as error:  # A damaged archive raises whatever its reader trips on.
        raise UserError(f"{path} is damaged, or is not PyTorch's file of weights.") from error
    if not isinstance(content, Mapping):
        raise UserError(f"{path} holds no state dict.")
    inner = (content.get(key) for key in ("model", "state_dict", "model_state_dict"))
    content = next((part for part in inner if isinstance(part, Mapping)), content)
    return {
        str(name): tensor.detach().float().numpy()
        for name, tensor in content.items()
        if isinstance(tensor, torch.Tensor)
    }
