"""Records torchvision's detections, losses and ROIAlign. Only this script needs torchvision.

python tests/golden/torchvision/record.py [FOLDER SHORTER_SIDE LONGER_SIDE]
"""

import json
import sys
import zlib
from pathlib import Path

import numpy as np

MODELS = {
    "faster_rcnn": "fasterrcnn_resnet50_fpn",
    "mask_rcnn": "maskrcnn_resnet50_fpn",
    "retinanet": "retinanet_resnet50_fpn",
    "ssd": "ssd300_vgg16",
}
FROZEN = ("mask_rcnn", "retinanet")  # Frozen batch norm at epsilon 0, as in the published files.
LABELS = 6
# Gains that give scores a wide spread, and boxes a modest one.
GAINS = {"bn3.weight": 0.3, "features.0.weight": 0.02, "inner_blocks": 0.1, "scale_weight": 20}
GAINS |= {"cls_": 2, "fcn_logits": 4, "regression_head.module_list": 0.5, "bbox_reg": 0.5}
POOLINGS = [(2, True), (2, False), (0, True), (0, False), (1, True), (3, False)]
STRIDES = (4, 8, 16, 32)


def seeded_weights(shapes):
    """Random in every array, batch-norm statistics included, yet of a steady scale."""
    weights = {}
    for name, shape in shapes.items():
        noise = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32) * 2 - 1
        if len(shape) > 1:
            noise *= np.sqrt((3 if "fpn" in name else 5) / np.prod(shape[1:]))
        else:
            noise = 0.2 * noise + name.endswith(("weight", "running_var"))
        noise *= np.prod([gain for part, gain in GAINS.items() if part in name])
        weights[name] = np.asarray(noise - 4 * name.endswith("head.cls_logits.bias"), np.float32)
    return weights


def picture(height, width):
    """Patches of colour, with noise."""
    rng = np.random.default_rng([height, width])
    patches = rng.integers(0, 200, (height // 23 + 1, width // 31 + 1, 3)).repeat(23, 0)
    noise = rng.integers(0, 56, (height, width, 3))
    return (patches.repeat(31, 1)[:height, :width] + noise).astype(np.uint8)


def pictures():
    """One to enlarge and one to shrink; one wide and one tall."""
    return [picture(113, 171), picture(701, 433)]


def scenes(size):
    """Two images at the model's own scale, with boxes, labels from 1, and masks."""
    rng = np.random.default_rng(0)
    height, width = (300, 300) if size is None else (size[0], size[0] * 4 // 3)
    for extra, sides in enumerate([[(219, 61), (33, 25), (50, 117)], [(150, 171), (57, 38)]]):
        shape = (height, width) if size is None else (height, width - 19 * extra)
        corners = rng.integers(0, np.array(shape[::-1]) - sides)
        boxes, (y, x) = np.hstack([corners, corners + sides]), np.indices(shape) + 0.5
        masks = [
            np.hypot((2 * x - x1 - x2) / (x2 - x1), (2 * y - y1 - y2) / (y2 - y1)) < 1
            for x1, y1, x2, y2 in boxes
        ]
        labels = rng.integers(1, LABELS, len(boxes))
        yield picture(*shape), boxes.astype(np.float32), labels, np.array(masks, np.uint8)


def pooling_case():
    """A pyramid; boxes of all sizes, some empty or past the edge; and a weight for each output."""
    rng = np.random.default_rng(0)
    maps = [rng.normal(size=(320 // s, 448 // s, 2)).astype(np.float32) for s in STRIDES]
    corners, sides = rng.uniform(-30, 300, (24, 2)), np.geomspace(0.5, 500, 24)[:, None]
    boxes = np.hstack([corners, corners + sides * rng.uniform(0.7, 1.2, (24, 2))])
    boxes[0, 2:] = boxes[0, :2]
    return maps, boxes.astype(np.float32), rng.normal(size=(24, 5, 5, 2)).astype(np.float32)


def record_pooling(torch, torchvision):
    (maps, boxes, weights), arrays = pooling_case(), {}
    boxes = [torch.tensor(boxes)]
    leaves = [torch.tensor(x, requires_grad=True) for x in maps]
    inputs = [x.permute(2, 0, 1)[None] for x in leaves]

    def keep(name, crops, sources):
        crops = crops.permute(0, 2, 3, 1)
        gradients = torch.autograd.grad((crops * torch.tensor(weights)).sum(), sources)
        arrays[name] = crops.detach().numpy()
        arrays.update({f"{name}/gradient{i}": x.numpy() for i, x in enumerate(gradients)})

    for samples, aligned in POOLINGS:
        crops = torchvision.ops.roi_align(inputs[2], boxes, 5, 1 / 16, samples, aligned)
        keep(f"{samples}/{aligned}", crops, leaves[2:3])
    for samples in (2, 0):
        pool = torchvision.ops.MultiScaleRoIAlign(list("0123"), 5, samples)
        crops = pool(dict(zip("0123", inputs, strict=True)), boxes, [(320, 448)])
        keep(f"{samples}/pyramid", crops, leaves)
    return arrays


def record_model(torch, torchvision, ours, size):
    sizes = {} if ours == "ssd" else dict(min_size=size[0], max_size=size[1])
    model = torchvision.models.get_model(
        MODELS[ours], weights=None, weights_backbone=None, num_classes=LABELS, **sizes
    )
    norms = {n: m for n, m in model.named_modules() if isinstance(m, torch.nn.BatchNorm2d)}
    for name, norm in norms.items() if ours in FROZEN else ():
        model.set_submodule(name, torchvision.ops.FrozenBatchNorm2d(norm.num_features, eps=0.0))
    shapes = {name: list(x.shape) for name, x in model.state_dict().items()}
    model.load_state_dict({name: torch.tensor(x) for name, x in seeded_weights(shapes).items()})

    def tensor(image):
        return torch.tensor(image).permute(2, 0, 1) / 255

    arrays = dict(shapes=json.dumps(shapes), size=size)
    for i, image in enumerate(pictures()):
        [found] = model.eval()([tensor(image)])
        if "masks" in found:
            found["masks"] = torch.tensor(np.packbits(found["masks"][:, 0].numpy() > 0.5, -1))
        arrays |= {f"{i}/{name}": x.numpy() for name, x in found.items()}

    model.train()
    for norm in norms.values():
        norm.eval()
    images, *columns = zip(*scenes(None if ours == "ssd" else size), strict=True)
    targets = [
        dict(zip(("boxes", "labels", "masks"), map(torch.tensor, row), strict=True))
        for row in zip(*columns, strict=True)
    ]
    losses = model(list(map(tensor, images)), targets)
    return arrays | {f"loss/{name}": x.numpy() for name, x in losses.items()}


def main(folder=Path(__file__).parent, shorter=192, longer=300):
    import torch
    import torchvision

    torch.randperm = torch.arange  # So the samplers take the first rows that qualify.
    np.savez_compressed(Path(folder, "roi_align.npz"), **record_pooling(torch, torchvision))
    for ours in MODELS:
        with torch.no_grad():
            arrays = record_model(torch, torchvision, ours, (int(shorter), int(longer)))
        np.savez_compressed(Path(folder, f"{ours}.npz"), **arrays)


if __name__ == "__main__":
    main(*sys.argv[1:])
