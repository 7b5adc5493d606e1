"""The peer's side of `rcnn_speed.py`: `fasterrcnn_resnet50_fpn`, as its recipe trains it.

Runs in the peer's environment. Writes its weights beside the case, and then answers jobs.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torchvision
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone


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
    images = list(torch.tensor(case["images"], device=device).permute(0, 3, 1, 2) / 255)
    targets = [
        {
            "boxes": torch.tensor(boxes, device=device),
            "labels": 1 + torch.tensor(labels, device=device).long(),
        }
        for boxes, labels in zip(case["boxes"], case["labels"], strict=True)
    ]
    # At a rate of 0 a step does all its work, and the weights stay those of the other side.
    trained = [x for x in model.parameters() if x.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=0, momentum=0.9, weight_decay=1e-4)

    def train() -> float:
        optimizer.zero_grad()
        loss = torch.stack([*model.train()(images, targets).values()]).sum()
        loss.backward()
        optimizer.step()
        return loss.item()

    @torch.inference_mode()
    def infer() -> list[float]:
        return model.eval()(images[:1])[0]["scores"].tolist()

    jobs: dict[str, Callable] = {"train": train, "infer": infer}
    print(json.dumps(f"torchvision {torchvision.__version__}"), flush=True)
    for line in sys.stdin:
        start = time.perf_counter()
        result = jobs[line.strip()]()  # Its result is on the host, so the device has finished.
        print(json.dumps([time.perf_counter() - start, result]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
