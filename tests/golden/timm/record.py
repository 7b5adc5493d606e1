"""Records timm's feature maps. Run it in an environment with timm; the tests need none."""

import json
import zlib
from pathlib import Path

import numpy as np

NAMES = {
    "mobilenet_v1": "mobilenetv1_100.ra4_e3600_r224_in1k",
    "mobilenet_v2": "mobilenetv2_100.ra_in1k",
    "resnet18": "resnet18.a1_in1k",
    "resnet34": "resnet34.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "resnet101": "resnet101.a1_in1k",
    "vgg16": "vgg16.tv_in1k",
}
PRETRAINED = ("mobilenet_v2", "resnet18", "resnet50", "vgg16")
# The modules of timm whose outputs are our maps.
MAPS = {
    "mobilenet_v1": {"c3": "blocks.2", "c4": "blocks.3", "c5": "blocks.4"},
    "mobilenet_v2": {"c3": "blocks.2", "c4_expanded": "blocks.5.0.bn1", "c5": "bn2"},
    "vgg16": {"c3": "features.22", "c4": "features.29"},
}
RESNET_MAPS = {"c3": "layer2", "c4": "layer3", "c5": "layer4"}
SAMPLE = np.s_[..., ::16]  # Of the channels.


def image():
    return np.random.default_rng(0).integers(0, 256, (1, 64, 96, 3), np.uint8)


def seeded_weights(shapes):
    """Random in every array, batch-norm statistics included, yet of a steady scale."""
    weights = {}
    for name, shape in shapes.items():
        noise = np.random.default_rng(zlib.crc32(name.encode())).uniform(-1, 1, shape)
        if len(shape) == 4:
            noise *= np.sqrt(4 / np.prod(shape[1:]))
        else:
            noise = 0.2 * noise + name.endswith(("weight", "running_var"))
        weights[name] = noise.astype(np.float32)
    return weights


def main():
    import timm
    import torch

    def features(ours, model):
        found, config = {}, model.pretrained_cfg
        for name, module in MAPS.get(ours, RESNET_MAPS).items():
            model.get_submodule(module).register_forward_hook(
                lambda _, __, y, name=name: found.update(
                    {name: y.permute(0, 2, 3, 1).numpy()[SAMPLE].copy()}
                )
            )
        x = (image() / 255 - config["mean"]) / config["std"]
        with torch.no_grad():
            model.eval().forward_features(torch.tensor(x, dtype=torch.float32).permute(0, 3, 1, 2))
        return found

    for ours, theirs in NAMES.items():
        model = timm.create_model(theirs)
        shapes = {
            k: list(v.shape)
            for k, v in model.state_dict().items()
            if v.ndim and not k.startswith(("pre_logits", "head", "fc", "classifier"))
        }
        model.load_state_dict(
            {k: torch.tensor(v) for k, v in seeded_weights(shapes).items()}, strict=False
        )
        arrays = {f"seeded/{name}": value for name, value in features(ours, model).items()}
        if ours in PRETRAINED:
            model = timm.create_model(theirs, pretrained=True)
            arrays |= {f"pretrained/{name}": value for name, value in features(ours, model).items()}
        np.savez_compressed(
            Path(__file__).with_name(f"{ours}.npz"),
            shapes=json.dumps(shapes),
            timm=timm.__version__,
            **arrays,
        )


if __name__ == "__main__":
    main()
