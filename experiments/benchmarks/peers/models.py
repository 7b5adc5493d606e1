"""torchvision's side of the races of whole models. All weights are random, from one seed."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch._inductor.config
import torchvision
from torch import nn
from torchvision.models import detection
from torchvision.models.detection import ssd, ssdlite
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from experiments.benchmarks import inputs

VERSION = f"torchvision {torchvision.__version__.partition('+')[0]}"
DEVICE = os.environ.get("BENCHMARK_DEVICE", "cpu")  # That of jaxdet.
_TERMS = dict(classification="class", bbox_regression="box", loss_mask="mask")
_TERMS |= dict(loss_classifier="class", loss_box_reg="box")
_TERMS |= dict(loss_objectness="rpn_class", loss_rpn_box_reg="rpn_box")
_CANDIDATES = 500  # So many scores of an image pass a single-shot detector's threshold.
# The networks. What lies between them has shapes that follow the data, and Python's loops.
_COMPILED = ("backbone", "head", "rpn.head", "roi_heads.box_head", "roi_heads.mask_head")


def device_peak() -> int | None:
    return torch.cuda.max_memory_allocated() if DEVICE == "cuda" else None


class _MobileNetFeatures(nn.Module):
    """MobileNetV2's expansion at stride 16 and its last map, then four extra stages."""

    def __init__(self) -> None:
        super().__init__()
        layers = torchvision.models.mobilenet_v2().features
        for block in layers[1:-1]:  # Or this random network would magnify every rounding.
            block.conv[-1].weight.data *= 0.2 if block.use_res_connect else 1
            for unit in block.conv[:-2]:
                unit[1].bias.data += 1
        stages = [
            nn.Sequential(*layers[:14], layers[14].conv[0]),
            nn.Sequential(*layers[14].conv[1:], *layers[15:]),
        ]
        widths = [(1280, 512), (512, 256), (256, 256), (256, 128)]
        self.stages = nn.ModuleList(
            stages + [ssdlite._extra_block(*pair, nn.BatchNorm2d) for pair in widths]
        )

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        maps = {}
        for i, stage in enumerate(self.stages):
            x = maps[str(i)] = stage(x)
        return maps


def _ssdlite(size: list[int], columns: int) -> nn.Module:
    anchors = DefaultBoxGenerator([[2, 3]] * 6, min_ratio=0.2, max_ratio=0.95, clip=False)
    anchors._wh_pairs = [pairs[[0, 2, 3, 4, 5, 1]] for pairs in anchors._wh_pairs]  # In our order.
    head = ssdlite.SSDLiteHead([576, 1280, 512, 256, 256, 128], [6] * 6, columns, nn.BatchNorm2d)
    limits = dict(nms_thresh=0.6, detections_per_img=100)
    return ssd.SSD(_MobileNetFeatures(), anchors, size, columns, head=head, **limits)


def _on_resnet50(name: str, size: list[int], columns: int) -> nn.Module:
    """As its recipe trains it: batch norm, the stem and the first stage are frozen."""
    pyramid = dict(returned_layers=[2, 3, 4], extra_blocks=LastLevelP6P7(256, 256))
    backbone = resnet_fpn_backbone(
        backbone_name="resnet50", weights=None, **(pyramid if name == "retinanet" else {})
    )
    kind = dict(
        retinanet=detection.RetinaNet,
        faster_rcnn=detection.FasterRCNN,
        mask_rcnn=detection.MaskRCNN,
    )[name]
    model = kind(backbone, num_classes=columns, min_size=min(size), max_size=max(size))
    # These keep the activations' scale steady, and spread the scores.
    gains = {"bn3.weight": 0.3, "cls_score.weight": 30, "head.cls_logits.weight": 3}
    for key, x in model.state_dict().items():
        x *= next((gain for part, gain in gains.items() if key.endswith(part)), 1)
    return model


def _built(name: str, size: list[int], classes: int) -> nn.Module:
    torch.manual_seed(0)
    return _ssdlite(size, 1 + classes) if name == "ssd" else _on_resnet50(name, size, 1 + classes)


def _tensors(images: np.ndarray) -> list[torch.Tensor]:
    return list(torch.from_numpy(images).to(DEVICE).permute(0, 3, 1, 2) / 255)


def weights(name: str, size: list[int], classes: int, folder: str) -> Callable[[], float]:
    """Writes them for both sides, and gives a threshold that leaves NMS a usual amount of work."""
    model = _built(name, size, classes).to(DEVICE)

    @torch.no_grad()
    def write() -> float:
        threshold = 0.05
        if name in ("ssd", "retinanet"):
            for norm in (x for x in model.modules() if isinstance(x, nn.BatchNorm2d)):
                norm.momentum = 1.0  # It takes these images' statistics.
            images = _tensors(inputs.scenes(8 if name == "ssd" else 1, (*size,), classes).images)
            for mode in (True, False) if name == "ssd" else (False,):
                maps = model.train(mode).backbone(model.transform(images)[0].tensors)
                logits = model.head([*maps.values()])["cls_logits"][0]
            scores = logits.softmax(-1)[:, 1:] if name == "ssd" else logits.sigmoid()
            threshold = scores.flatten().topk(_CANDIDATES).values[-1].item()
        arrays = {key: x.cpu().numpy() for key, x in model.state_dict().items()}
        np.savez(Path(folder, f"{name}.npz"), **arrays)
        return threshold

    return write


def _loaded(
    name: str, size: list[int], classes: int, folder: str, channels_last: bool, compiled: bool
) -> nn.Module:
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True  # As in JAX.
    model = _built(name, size, classes)
    with np.load(Path(folder, f"{name}.npz")) as arrays:
        for key, x in model.state_dict().items():
            x.copy_(torch.from_numpy(arrays[key]))
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model.transform.register_forward_hook(
        lambda _, __, out: setattr(out[0], "tensors", out[0].tensors.to(memory_format=layout))
    )
    for path, module in model.to(DEVICE, memory_format=layout).named_modules():
        if compiled and path in _COMPILED:
            module.compile()
    return model


def _precision(dtype: str) -> contextlib.AbstractContextManager:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == "bfloat16")


def infer(batch: int, dtype: str, threshold: float, **case: Any) -> Callable[[], list]:
    """From uint8 images on the host to each one's detections there, with full-size masks."""
    torch._inductor.config.freezing = True  # Folds batch norm, and packs the kernels.
    model = _loaded(**case).eval()
    getattr(model, "roi_heads", model).score_thresh = threshold
    images = inputs.scenes(batch, case["size"], case["classes"]).images
    first_label = 0 if case["name"] == "retinanet" else 1

    def plain(found: dict[str, torch.Tensor]) -> dict[str, Any]:
        rows = dict(boxes=found["boxes"].float(), scores=found["scores"].float())
        rows |= dict(labels=found["labels"] - first_label)
        if "masks" in found:
            rows["mask"] = (found["masks"] > 0.5).cpu()[0].sum()
        return {key: x.cpu().numpy() for key, x in rows.items()}

    @torch.no_grad()
    def detect() -> list[dict[str, Any]]:
        with _precision(dtype):
            return list(map(plain, model(_tensors(images))))

    return detect


def targets_of(scenes: inputs.Scenes, first_label: int = 1, masks: bool = False) -> list[dict]:
    targets = []
    for boxes, labels in zip(scenes.boxes, scenes.labels, strict=True):
        target = dict(boxes=boxes, labels=first_label + labels.astype(np.int64))
        if masks:
            target["masks"] = np.zeros((len(boxes), *scenes.images.shape[1:3]), np.uint8)
            for mask, (x1, y1, x2, y2) in zip(target["masks"], boxes.astype(int), strict=True):
                mask[y1:y2, x1 : (x1 + x2) // 2] = 1
        targets.append({key: torch.from_numpy(x).to(DEVICE) for key, x in target.items()})
    return targets


def train(batch: int, dtype: str, **case: Any) -> Callable[[], dict[str, float]]:
    """A step on a batch that is on the device. At a rate of 0 it does all its work, in place."""
    model, name = _loaded(**case).train(), case["name"]
    scenes = inputs.scenes(batch, case["size"], case["classes"])
    images = _tensors(scenes.images)
    targets = targets_of(scenes, 0 if name == "retinanet" else 1, name == "mask_rcnn")
    trained = [x for x in model.parameters() if x.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=0, momentum=0.9, weight_decay=1e-4, fused=True)

    checked = dict[str, float]()

    def step() -> dict[str, float]:
        optimizer.zero_grad()
        with _precision(dtype):
            terms = model(images, targets)
        loss = sum(terms.values(), torch.zeros((), device=DEVICE))
        loss.backward()
        if not checked:  # Only the first call is compared, so no other need do this work.
            checked.update({f"loss/{_TERMS[name]}": x.item() for name, x in terms.items()})
            norm = torch.nn.utils.get_total_norm([x.grad for x in trained if x.grad is not None])
            checked["gradient_norm"] = norm.item()
        optimizer.step()
        loss.item()
        return checked

    return step


def _ssd300(classes: int) -> tuple[nn.Module, torch.Tensor]:
    """Its anchors come with each cell's shapes in our order."""
    model = detection.ssd300_vgg16(weights=None, weights_backbone=None, num_classes=1 + classes)
    generator = model.anchor_generator
    generator._wh_pairs = [pairs[[0, *range(2, len(pairs)), 1]] for pairs in generator._wh_pairs]
    images = detection.image_list.ImageList(torch.zeros(1, 3, 300, 300), [(300, 300)])
    maps = [torch.zeros(1, 1, side, side) for side in (38, 19, 10, 5, 3, 1)]
    model.backbone = model.head = None
    return model, generator(images, maps)[0].to(DEVICE)


def loss(batch: int, classes: int, compiled: bool) -> Callable[[], list[float]]:
    """SSD300's matching, mining and loss, with the gradient for the head's outputs."""
    model, anchors = _ssd300(classes)
    targets = targets_of(inputs.scenes(batch, (300, 300), classes))
    arrays = inputs.head_outputs(batch, classes)
    codes, logits = (torch.from_numpy(x).to(DEVICE).requires_grad_() for x in arrays)

    def match(boxes: torch.Tensor) -> torch.Tensor:
        return model.proposal_matcher(torchvision.ops.box_iou(boxes, anchors))

    match, compute = (torch.compile(f, disable=not compiled) for f in (match, model.compute_loss))

    def run() -> list[float]:
        outputs = dict(bbox_regression=codes, cls_logits=logits)
        terms = compute(targets, outputs, [anchors] * batch, [match(t["boxes"]) for t in targets])
        total = terms["bbox_regression"] + terms["classification"]
        gradients = torch.autograd.grad(total, (codes, logits))
        return [total.item(), *(gradient[0].norm().item() for gradient in gradients)]

    return run


def post_process(batch: int, classes: int, compiled: bool) -> Callable[[], list]:
    """SSD300's softmax, decoding, top 400 of each class and NMS."""
    model, anchors = _ssd300(classes)
    codes, logits = (torch.from_numpy(x).to(DEVICE) for x in inputs.head_outputs(batch, classes))
    process = torch.compile(model.postprocess_detections, disable=not compiled)

    @torch.no_grad()
    def run() -> list[dict[str, Any]]:
        outputs = dict(bbox_regression=codes, cls_logits=logits)
        every = process(outputs, [anchors] * batch, [(300, 300)] * batch)
        rows = [{key: x.cpu().numpy() for key, x in found.items()} for found in every]
        return [found | dict(labels=found["labels"] - 1) for found in rows]

    return run
