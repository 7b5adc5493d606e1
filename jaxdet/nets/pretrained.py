"""ImageNet weights in timm's layout, by name from huggingface.co or from a local file."""

import json
import re
from pathlib import Path

import huggingface_hub
import numpy as np
import safetensors
import safetensors.numpy
from flax import traverse_util

from jaxdet.errors import UserError, first_few
from jaxdet.nets.backbones import Backbone
from jaxdet.nets.backbones.vgg import VGG16
from jaxdet.nets.quantization import is_range
from jaxdet.structs import Variables

_TIMM_LEAVES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}


def load_backbone(backbone: Backbone, variables: Variables, source: str) -> Variables:
    """A detector's variables, with ImageNet's in place of those under `backbone`.

    `source` is a name such as `timm/resnet18.a1_in1k`, a `.safetensors` file, or a folder that
    holds `model.safetensors`.
    """
    weights, card = _locate(source)
    try:
        arrays = safetensors.numpy.load_file(weights)
    except (safetensors.SafetensorError, TypeError) as error:
        raise UserError(f"init.backbone: {weights} is not a safetensors file: {error}") from error
    if isinstance(backbone, VGG16) and backbone.thinned:
        arrays = _thin_vgg_classifier(arrays)

    flat, misfits = traverse_util.flatten_dict(variables), []
    for path, ours in flat.items():
        if path[1] != "backbone" or len(path) == 3 or is_range(path):  # Not the classifier's.
            continue
        name = f"{backbone.timm_name('/'.join(path[2:-1]))}.{_TIMM_LEAVES[path[-1]]}"
        if name not in arrays:
            misfits.append(f"{name} is absent")
            continue
        theirs = arrays.pop(name)
        theirs = theirs.transpose(2, 3, 1, 0) if theirs.ndim == 4 else theirs  # OIHW to HWIO.
        if theirs.shape != ours.shape:
            misfits.append(f"{name} is {theirs.shape}, not {ours.shape}")
        if path[-1] == "var" and backbone.style.norm_epsilon == 0:
            theirs = theirs + 1e-5  # timm's epsilon, without which a dead channel is infinite.
        flat[path] = theirs.astype(ours.dtype)
    misfits = misfits or _surplus_blocks(arrays, variables)
    if misfits:
        raise UserError(
            f"init.backbone: {source} does not fit model.backbone: {first_few(misfits, 3)}.\n"
            "Name weights of the same architecture, or leave init.backbone empty."
        )
    if card.exists():
        _check_normalization(backbone, card, source)
    return traverse_util.unflatten_dict(flat)


def _locate(source: str) -> tuple[Path, Path]:
    """The weights, and timm's description of them, which a local file need not have."""
    path = Path(source).expanduser()
    if path.is_file():
        return path, path.with_name("config.json")
    if (path / "model.safetensors").is_file():
        return path / "model.safetensors", path / "config.json"
    # A mistyped path must not turn into a request.
    if (
        path.suffix in (".safetensors", ".pth", ".pt", ".bin")
        or (path.parent.is_dir() and path.parent.name != "timm")
        or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)
    ):
        raise UserError(
            f"init.backbone: no weights at {source}. Give a .safetensors file, or a name on "
            "huggingface.co such as timm/resnet18.a1_in1k."
        )
    try:
        card = huggingface_hub.hf_hub_download(source, "config.json")
        return Path(huggingface_hub.hf_hub_download(source, "model.safetensors")), Path(card)
    except (OSError, ValueError) as error:
        raise UserError(
            f"init.backbone: cannot download {source} from huggingface.co "
            f"({type(error).__name__}).\nCheck the name, or give the path of its model.safetensors."
        ) from error


def _thin_vgg_classifier(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """SSD keeps every fourth unit of VGG's fc6 and fc7, and every third tap of fc6."""
    every = {"fc1.weight": np.s_[::4, :, ::3, ::3], "fc2.weight": np.s_[::4, ::4]}
    return {
        name: array[every.get(name.removeprefix("pre_logits."), np.s_[::4])]
        if name.startswith("pre_logits.fc")
        else array
        for name, array in arrays.items()
    }


def _surplus_blocks(left: dict[str, np.ndarray], variables: Variables) -> list[str]:
    """Every array of ResNet-18 is in ResNet-34 too; only the leftovers tell them apart."""
    stages = {name.split("_")[0] for name in variables["params"]["backbone"]}
    blocks = {".".join(name.split(".")[:2]) for name in left if name.endswith(".weight")}
    return [f"{block} is extra" for block in sorted(blocks) if block.split(".")[0] in stages]


def _check_normalization(backbone: Backbone, card: Path, source: str) -> None:
    stated = json.loads(card.read_bytes()).get("pretrained_cfg", {})
    for field in ("mean", "std"):
        if field in stated and not np.allclose(stated[field], getattr(backbone, field), atol=1e-3):
            raise UserError(
                f"init.backbone: {source} was trained on input of another {field}. "
                f"Set model.backbone.{field} to {tuple(stated[field])}."
            )
