"""The peer's side of `ssd_speed.py`: the same SSDLite, built from torchvision's parts.

Runs in the peer's environment. Reads the name of a job per line, and answers in a line of JSON.
"""

import json
import sys
import time
from collections.abc import Callable

import numpy as np
import torch
import torchvision
from torch import nn
from torchvision.models.detection import ssd, ssdlite
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator


class Features(nn.Module):
    """MobileNetV2's expansion at stride 16 and its last map, then four extra stages."""

    def __init__(self) -> None:
        super().__init__()
        layers = torchvision.models.mobilenet_v2().features
        stages = [
            nn.Sequential(*layers[:14], layers[14].conv[0]),
            nn.Sequential(*layers[14].conv[1:], *layers[15:]),
        ]
        widths = [(1280, 512), (512, 256), (256, 256), (256, 128)]
        self.stages = nn.ModuleList(
            stages + [ssdlite._extra_block(*pair, nn.BatchNorm2d) for pair in widths]
        )

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        x, maps = x.contiguous(memory_format=torch.channels_last), {}
        for i, stage in enumerate(self.stages):
            x = maps[str(i)] = stage(x)
        return maps


def build(case: dict[str, np.ndarray]) -> ssd.SSD:
    anchors = DefaultBoxGenerator([[2, 3]] * 6, min_ratio=0.2, max_ratio=0.95, clip=False)
    anchors._wh_pairs = [pairs[[0, 2, 3, 4, 5, 1]] for pairs in anchors._wh_pairs]  # In our order.
    classes = int(case["classes"]) + 1
    head = ssdlite.SSDLiteHead([576, 1280, 512, 256, 256, 128], [6] * 6, classes, nn.BatchNorm2d)
    limits = dict(
        score_thresh=float(case["score_threshold"]), nms_thresh=0.6, detections_per_img=100
    )
    model = ssd.SSD(Features(), anchors, case["images"].shape[1:3], classes, head=head, **limits)

    layers = [
        layer
        for part in (model.backbone, head.regression_head, head.classification_head)
        for layer in part.modules()
        if isinstance(layer, nn.Conv2d | nn.BatchNorm2d)
    ]
    for i, layer in enumerate(layers):
        arrays = {
            key.split("/")[1]: torch.tensor(case[key]) for key in case if key.startswith(f"{i}/")
        }
        layer.load_state_dict(arrays)
    return model


def main(path: str, device: str) -> None:
    torch.backends.cudnn.benchmark = True
    case = dict(np.load(path))
    model = build(case).to(device, memory_format=torch.channels_last)
    images = list(torch.tensor(case["images"], device=device).permute(0, 3, 1, 2) / 255)
    targets = [
        {
            "boxes": torch.tensor(boxes, device=device),
            "labels": 1 + torch.tensor(labels, device=device).long(),
        }
        for boxes, labels in zip(case["boxes"], case["labels"], strict=True)
    ]
    # At a rate of 0 a step does all its work, and the weights stay those of the other side.
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9, weight_decay=4e-5)

    def train() -> float:
        optimizer.zero_grad()
        loss = torch.stack([*model.train()(images, targets).values()]).sum()
        loss.backward()
        optimizer.step()
        return loss.item()

    @torch.inference_mode()
    def infer(count: int) -> list[float]:
        return model.eval()(images[:count])[0]["scores"].tolist()

    jobs: dict[str, Callable] = {
        "train": train,
        "infer": lambda: infer(len(images)),
        "infer_one": lambda: infer(1),
    }
    print(json.dumps(f"torchvision {torchvision.__version__}"), flush=True)
    for line in sys.stdin:
        start = time.perf_counter()
        result = jobs[line.strip()]()  # Its result is on the host, so the device has finished.
        print(json.dumps([time.perf_counter() - start, result]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
