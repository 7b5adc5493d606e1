"""torchvision's side of loading, with its v2 transforms on uint8 tensors or on Pillow's images."""

import collections
import csv
import os
from collections.abc import Callable
from pathlib import Path

import torch
import torchvision
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

VERSION = f"torchvision {torchvision.__version__.partition('+')[0]}"
BATCH = 8
_TRANSFORMS = {
    "color_jitter": v2.ColorJitter(brightness=0.2, contrast=0.2, saturation=0.2, hue=0.02),
    "zoom_out": v2.RandomZoomOut(fill=(124, 116, 104)),
    "ssd_crop": v2.RandomIoUCrop(),
    "flip": v2.RandomHorizontalFlip(),
}


def epoch(
    folder: str, augment: list[str], pillow: bool, draft: bool = False
) -> Callable[[], list[torch.Size]]:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    torch.manual_seed(0)
    corners = collections.defaultdict(list)
    for name, _, *box in [*csv.reader(Path(folder, "train.csv").read_text().splitlines())][1:]:
        corners[f"{folder}/{name}"].append(list(map(float, box)))
    ending = [v2.Resize((320, 320)), v2.SanitizeBoundingBoxes(), v2.ToImage()]
    transform, files = v2.Compose([_TRANSFORMS[name] for name in augment] + ending), list(corners)

    def load(file: str) -> torch.Tensor:
        if pillow:
            opened = Image.open(file)
            width = opened.width
            opened.draft("RGB", (320, 320) if draft else None)
            image, scale = opened.convert("RGB"), opened.width / width
        else:
            image, scale = tv_tensors.Image(torchvision.io.decode_image(file, mode="RGB")), 1
        size, scaled = v2.functional.get_size(image), scale * torch.tensor(corners[file])
        boxes = tv_tensors.BoundingBoxes(scaled, format="XYXY", canvas_size=size)
        target = {"boxes": boxes, "labels": torch.zeros(len(boxes), dtype=torch.int64)}
        return transform(image, target)[0].permute(1, 2, 0)

    starts = range(0, len(files), BATCH)
    return lambda: [torch.stack([*map(load, files[i : i + BATCH])]).shape for i in starts]
