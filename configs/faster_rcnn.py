"""Faster R-CNN. By default, a small one that learns from scratch in minutes on a CPU.

configs/faster_rcnn.py:resnet18_fpn   starts from ImageNet; the one to use for photographs on a CPU
configs/faster_rcnn.py:resnet50_fpn   Detectron2's 1x recipe for COCO
configs/faster_rcnn.py:resnet50_dc5   the same on one dilated map
configs/faster_rcnn.py:vgg16          tf-faster-rcnn's recipe for VOC 2007
configs/faster_rcnn.py:resnet101      the same, with ResNet's last stage as the head (C4)
configs/faster_rcnn.py:torchvision    for the weights of fasterrcnn_resnet50_fpn
"""

from ml_collections import ConfigDict

from jaxdet import sweeps
from jaxdet.config import with_variant


def get_config(variant: str = "small") -> ConfigDict:
    variants = small, resnet18_fpn, resnet50_fpn, resnet50_dc5, vgg16, resnet101, torchvision
    return with_variant(variant, *variants)


def sweep(variant: str = "small") -> list[dict]:
    return sweeps.rates_and_seeds(get_config(variant))


def small(config: ConfigDict) -> None:
    model = config.model
    model.name = "faster_rcnn"
    model.backbone = dict(name="small")
    model.features = ("c3", "c4", "c5")
    model.neck = dict(name="fpn", channels=32, extra_levels=0, smooth=0)
    model.anchors = dict(name="multiscale", scale=4.0, scales_per_octave=1, aspect_ratios=(1.0,))
    model.matcher = dict(name="top_k", k=4)
    model.rpn = dict(channels=32, samples=128, train_top_k=200, train_proposals=128)
    model.rpn.update(test_top_k=200, test_proposals=128)
    model.pooler = dict(name="roi_align", size=7, samples=1)
    model.head = dict(name="mlp", width=128)
    model.roi = dict(samples=64, positive_share=0.5, shared_boxes=True)
    config.data.resize = "keep_aspect"
    config.data.augment = (
        dict(name="scale_jitter", scales=(0.85, 1.18), shift=0.05, min_visible=0.5),
        dict(name="flip"),
        dict(name="color_jitter"),
    )
    config.train.ema = 0.99
    config.optimizer.update(name="muon", learning_rate=0.02, weight_decay=0.02)


def resnet18_fpn(config: ConfigDict) -> None:
    small(config)
    model = config.model
    model.backbone = dict(name="resnet18")
    model.features = ("c2", "c3", "c4", "c5")
    model.neck = dict(name="fpn", channels=64, extra_levels=1, extra="subsample")
    model.rpn.update(channels=64, train_top_k=400, train_proposals=300)
    model.rpn.update(test_top_k=400, test_proposals=300)
    model.pooler.samples = 2
    model.head.width = 256
    model.roi.update(samples=128, positive_share=0.25)
    config.init.backbone = "timm/resnet18.a1_in1k"
    config.data.resize = "shorter_side"
    config.train.update(batch_size=4, epochs=12, min_steps=1000)
    config.train.update(freeze=("backbone/stem", "backbone/layer1_*"), frozen_norm=True)
    config.optimizer.update(name="adamw", learning_rate=1.5e-3, weight_decay=0.05)
    config.optimizer.multipliers = {"backbone": 0.3}


def resnet50_fpn(config: ConfigDict) -> None:
    model = config.model
    model.name = "faster_rcnn"
    model.rpn = dict(train_proposals=1000, box_loss=dict(name="smooth_l1", beta=0))
    model.roi = dict(box_loss=dict(name="smooth_l1", beta=0))
    model.nms = dict(score_threshold=0.05)
    config.init.backbone = "timm/resnet50.a1_in1k"
    config.data.update(size=(800, 1333), resize="shorter_side")
    # Objects appear as at a shorter side of 640 to 800 pixels.
    config.data.augment = (dict(name="scale_jitter", scales=(0.8, 1), shift=0), dict(name="flip"))
    config.train.update(steps=90_000, batch_size=16)
    config.train.update(freeze=("backbone/stem", "backbone/layer1_*"), frozen_norm=True)
    config.optimizer.update(name="sgd", learning_rate=0.02, weight_decay=1e-4)
    config.optimizer.update(schedule="steps", drops=(2 / 3, 8 / 9), warmup=1 / 90)


def resnet50_dc5(config: ConfigDict) -> None:
    resnet50_fpn(config)
    model = config.model
    model.backbone = dict(name="resnet50", strides=(2, 2, 1), dilations=(1, 1, 2))
    model.features, model.neck = ("c5",), "none"
    model.anchors = dict(name="grid", scales=(1 / 8, 1 / 4, 1 / 2, 1, 2), offset=(8, 8))
    model.rpn.update(channels=2048, train_top_k=12_000, train_proposals=2000, test_top_k=6000)


def vgg16(config: ConfigDict) -> None:
    """`data.path` is a VOCdevkit folder."""
    model = config.model
    model.name = "faster_rcnn"
    model.backbone = dict(name="vgg16", thinned=False)
    model.features, model.neck = ("c4",), "none"
    model.anchors = dict(name="grid", scales=(0.5, 1, 2), offset=(8, 8))
    model.rpn = dict(channels=512, inside_only=True, train_top_k=12_000, train_proposals=2000)
    model.rpn.update(test_top_k=6000, test_proposals=300)
    model.pooler = dict(name="crop_and_resize", size=14)
    model.head = dict(name="last_stage")
    model.roi = dict(samples=256, box_loss=dict(name="smooth_l1", beta=1))
    model.nms = dict(iou_threshold=0.3, score_threshold=0)
    config.init.backbone = "timm/vgg16.tv_in1k"
    config.data.update(size=(600, 1000), resize="shorter_side", pixel_origin=1)
    config.train.update(steps=70_000, batch_size=1, freeze=("backbone/conv[12]_*",))
    config.optimizer.update(name="sgd", learning_rate=1e-3, weight_decay=1e-4)
    config.optimizer.update(schedule="steps", drops=(5 / 7,), warmup=0)
    config.optimizer.multipliers = {"*/bias": 2}
    config.eval.update(protocols=("voc07", "coco"), batch_size=1)


def resnet101(config: ConfigDict) -> None:
    vgg16(config)
    config.model.backbone = dict(name="resnet101", strides=(2, 2, 1))
    config.model.pooler.size = 7
    config.init.backbone = "timm/resnet101.a1_in1k"
    config.train.update(freeze=("backbone/stem", "backbone/layer1_*"), frozen_norm=True)
    config.optimizer.multipliers = ()


def torchvision(config: ConfigDict) -> None:
    resnet50_fpn(config)
    model = config.model
    model.style = dict(norm_epsilon=0)  # As the published weights were trained.
    model.anchors = dict(name="rounded")
    model.pooler = dict(name="roi_align", aligned=False)
    model.rpn, model.roi = {}, {}
    config.data.update(resample="torchvision", paste="torchvision", augment=("flip",))
    config.train.update(steps=0, batch_size=2, epochs=12, min_steps=500)
    config.optimizer.learning_rate = 0.005
    config.eval.update(pad_to=32, batch_size=1)
