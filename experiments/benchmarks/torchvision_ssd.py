"""The peer's side of `ssd_speed.py`: the same SSDLite, built from torchvision's parts.

Runs in the peer's environment.
"""

import sys

import numpy as np
import torch
import torchvision
from torch import nn
from torchvision.models.detection import ssd, ssdlite
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
from torchvision_jobs import images_of, serve, training_step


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
    images, train = images_of(case, device), training_step(model, case, device, 4e-5)

    @torch.inference_mode()
    def infer(count: int) -> list[float]:
        return model.eval()(images[:count])[0]["scores"].tolist()

    serve({"train": train, "infer": lambda: infer(len(images)), "infer_one": lambda: infer(1)})


if __name__ == "__main__":
    main(*sys.argv[1:])
