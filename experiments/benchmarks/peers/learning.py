"""The peers' commands for learning from scratch. Each adds its scores to a `metrics.jsonl`.

python -m experiments.benchmarks.peers.learning PEER DATA WORKDIR SEED SETTINGS_AS_JSON
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import cv2
import torch


def _record(workdir: Path, score: float) -> None:
    with open(workdir / "metrics.jsonl", "a") as file:
        print(json.dumps({"val/AP50": score}), file=file)


def ultralytics(
    data: Path, workdir: Path, seed: int, model: str, unscored: int, **settings: Any
) -> None:
    """Offline: it would look up hosts, send analytics, and download a font that it does not use."""
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(workdir))
    (workdir / "Ultralytics").mkdir()
    (workdir / "Ultralytics/Arial.ttf").touch()
    from ultralytics import YOLO

    network = YOLO(model)
    network.add_callback(
        "on_train_start", lambda _: torch.set_num_threads(len(os.sched_getaffinity(0)))
    )
    network.add_callback(
        "on_train_epoch_end", lambda run: setattr(run.args, "val", run.epoch >= unscored)
    )
    network.add_callback(
        "on_fit_epoch_end", lambda run: _record(workdir, run.metrics["metrics/mAP50(B)"])
    )
    quiet = dict(plots=False, save=False, verbose=False, pretrained=False, amp=False, device="cpu")
    network.train(
        data=data / "yolo/data.yaml", project=workdir, seed=seed, cache="ram", **quiet, **settings
    )


def _examples(root: Path, split: str) -> tuple[Any, list[tuple[torch.Tensor, dict]]]:
    """A COCO split, and its images at the network's size, in memory."""
    from pycocotools.coco import COCO

    coco, examples = COCO(root / "annotations" / f"instances_{split}.json"), []
    for id, entry in coco.imgs.items():
        pixels = cv2.imread(str(root / split / entry["file_name"]), cv2.IMREAD_COLOR_RGB)
        assert pixels is not None
        scale = torch.tensor([320 / entry["width"], 320 / entry["height"]] * 2)
        boxes = torch.tensor([row["bbox"] for row in coco.imgToAnns[id]]) * scale
        boxes[:, 2:] += boxes[:, :2]
        labels = torch.tensor([row["category_id"] for row in coco.imgToAnns[id]])
        image = torch.from_numpy(cv2.resize(pixels, (320, 320))).permute(2, 0, 1) / 255
        examples.append((image, dict(boxes=boxes, labels=labels, id=id, scale=scale)))
    return coco, examples


def _flipped(image: torch.Tensor, target: dict) -> tuple[torch.Tensor, dict]:
    boxes = target["boxes"].clone()
    for axis in (axis for axis in (0, 1) if torch.rand(()) < 0.5):
        image, boxes[:, [axis, axis + 2]] = image.flip(2 - axis), 320 - boxes[:, [axis + 2, axis]]
    return image, dict(boxes=boxes, labels=target["labels"])


@torch.no_grad()
def _ap50(model: torch.nn.Module, coco: Any, examples: list) -> float:
    from pycocotools.cocoeval import COCOeval

    images, targets, rows = *zip(*examples, strict=True), []
    every = [found for i in range(0, len(images), 8) for found in model.eval()(images[i : i + 8])]
    for found, target in zip(every, targets, strict=True):
        boxes = found["boxes"] / target["scale"]
        boxes[:, 2:] -= boxes[:, :2]
        columns = boxes.tolist(), found["scores"].tolist(), found["labels"].tolist()
        rows += [
            dict(image_id=target["id"], bbox=box, score=score, category_id=label)
            for box, score, label in zip(*columns, strict=True)
        ]
    if not rows:
        return 0.0
    scorer = COCOeval(coco, coco.loadRes(rows), "bbox")
    scorer.params.iouThrs, scorer.params.areaRng = [0.5], scorer.params.areaRng[:1]
    scorer.evaluate()
    scorer.accumulate()
    return float(scorer.eval["precision"][..., -1].mean())


def ssdlite(
    data: Path,
    workdir: Path,
    seed: int,
    epochs: int,
    batch: int,
    rate: float,
    unscored: int,
    anchors: list[float] | None = None,
) -> None:
    """AdamW on a one-cycle schedule, with flips. `anchors` are its least and greatest scales."""
    from torchvision.models.detection import anchor_utils, ssdlite320_mobilenet_v3_large

    torch.manual_seed(seed)
    (_, train), (coco, val) = (_examples(data / "coco", split) for split in ("train", "val"))
    model = ssdlite320_mobilenet_v3_large(
        weights_backbone=None,
        num_classes=1 + len(coco.cats),
        norm_layer=torch.nn.BatchNorm2d,  # Its own momentum would lag behind so short a run.
        score_thresh=0.01,
    ).to(memory_format=torch.channels_last)
    if anchors:
        model.anchor_generator = anchor_utils.DefaultBoxGenerator([[2, 3]] * 6, *anchors)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.01, fused=True)
    steps = len(train) // batch
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, epochs * steps, pct_start=0.1)
    for epoch in range(1, epochs + 1):
        for rows in torch.randperm(len(train))[: steps * batch].view(steps, batch):
            images, targets = zip(*(_flipped(*train[row]) for row in rows), strict=True)
            optimizer.zero_grad()
            sum(model.train()(images, targets).values(), torch.zeros(())).backward()
            optimizer.step()
            schedule.step()
        if epoch > unscored:
            _record(workdir, _ap50(model, coco, val))


if __name__ == "__main__":
    peer, data, workdir, seed, settings = sys.argv[1:]
    learn: Any = dict(ultralytics=ultralytics, ssdlite=ssdlite)[peer]
    learn(Path(data), Path(workdir), int(seed), **json.loads(settings))
