"""The peer's side of `loading_speed.py`: the same work with torchvision's v2 transforms.

Runs in the peer's environment. Reads the name of a recipe per line, and answers in a line of JSON.
It times uint8 tensors and Pillow images, and answers with the faster.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torchvision
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

JITTER = v2.ColorJitter(brightness=0.2, contrast=0.2, saturation=0.2, hue=0.02)
ZOOM = v2.RandomZoomOut(fill=(124, 116, 104))
CROP, FLIP = v2.RandomIoUCrop(), v2.RandomHorizontalFlip()
RECIPES = {
    "ssd": [JITTER, ZOOM, CROP, FLIP],
    "ssdlite": [JITTER, CROP, FLIP],
    "crop": [CROP, FLIP],
    "flip": [FLIP],
}
DECODERS: list[Callable[[str], Any]] = [
    lambda file: tv_tensors.Image(torchvision.io.decode_image(file, mode="RGB")),
    lambda file: Image.open(file).convert("RGB"),
]


def epoch(case: list, recipe: str, decode: Callable, batch_size: int) -> tuple[float, list[int]]:
    ending = [v2.Resize((320, 320)), v2.SanitizeBoundingBoxes(), v2.ToImage()]
    transform, start = v2.Compose(RECIPES[recipe] + ending), time.perf_counter()
    for first in range(0, len(case), batch_size):
        images = []
        for file, corners in case[first : first + batch_size]:
            image = decode(file)
            size = v2.functional.get_size(image)
            boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=size)
            target = {"boxes": boxes, "labels": torch.zeros(len(corners), dtype=torch.int64)}
            images.append(transform(image, target)[0].permute(1, 2, 0))
        batch = torch.stack(images)
    return time.perf_counter() - start, list(batch.shape)


def main(path: str, batch_size: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    case = json.loads(Path(path).read_text())
    print(json.dumps(f"torchvision {torchvision.__version__}"), flush=True)
    for line in sys.stdin:
        timings = (epoch(case, line.strip(), decode, int(batch_size)) for decode in DECODERS)
        print(json.dumps(min(timings)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
