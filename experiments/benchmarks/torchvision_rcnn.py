"""The peer's side of `rcnn_speed.py`: `fasterrcnn_resnet50_fpn`, as its recipe trains it.

Runs in the peer's environment. Writes its weights beside the case, and then answers jobs.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision_jobs import images_of, serve, training_step


def build(size: tuple[int, int]) -> FasterRCNN:
    """Batch norm, the stem and the first stage are frozen. The weights are random."""
    torch.manual_seed(0)
    backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None, trainable_layers=3)
    model = FasterRCNN(backbone, num_classes=91, min_size=min(size), max_size=max(size))
    for name, x in model.state_dict().items():
        x *= 0.3 if name.endswith("bn3.weight") else 30 if "cls_score.weight" in name else 1
    return model


def main(path: str, device: str) -> None:
    torch.backends.cudnn.benchmark = True
    case = dict(np.load(path))
    model = build(case["images"].shape[1:3])
    weights = {name: x.numpy() for name, x in model.state_dict().items()}
    np.savez(Path(path).with_name("weights.npz"), **weights)
    model = model.to(device, memory_format=torch.channels_last)
    model.backbone.register_forward_pre_hook(
        lambda _, inputs: inputs[0].contiguous(memory_format=torch.channels_last)
    )
    images, train = images_of(case, device), training_step(model, case, device, 1e-4)

    @torch.inference_mode()
    def infer() -> list[float]:
        return model.eval()(images[:1])[0]["scores"].tolist()

    serve({"train": train, "infer": infer})


if __name__ == "__main__":
    main(*sys.argv[1:])
