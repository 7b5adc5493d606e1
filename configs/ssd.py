"""SSD. By default, a small one that learns from scratch in minutes on a CPU.

configs/ssd.py:mobilenet_v2   starts from ImageNet; the one to use for photographs
configs/ssd.py:ssdlite        Sandler et al. (2018), section 6.2
configs/ssd.py:vgg16_300      Liu et al. (2016), on Pascal VOC
configs/ssd.py:torchvision    for the weights of ssd300_vgg16
"""

from ml_collections import ConfigDict

from jaxdet import sweeps
from jaxdet.config import with_variant


def get_config(variant: str = "small") -> ConfigDict:
    return with_variant(variant, small, mobilenet_v2, ssdlite, vgg16_300, torchvision)


def sweep(variant: str = "small") -> list[dict]:
    return sweeps.rates_and_seeds(get_config(variant))


def small(config: ConfigDict) -> None:
    model = config.model
    model.backbone = dict(name="small")
    model.features = ("c3", "c4", "c5")
    model.neck = dict(name="fpn", channels=32, extra_levels=0, smooth=0)
    model.head = dict(name="shared", channels=32, depth=1, kernel_size=1, one_tower=True)
    model.anchors = dict(name="multiscale", scale=4.0, scales_per_octave=1, aspect_ratios=(1.0,))
    model.matcher = dict(name="top_k", k=4)
    model.class_loss = dict(name="quality_focal")
    model.class_targets = "iou"
    model.box_loss = dict(name="iou", kind="giou")
    model.nms = dict(iou_threshold=0.6)
    model.vote_iou = 0.6
    config.data.augment = (
        dict(name="scale_jitter", scales=(0.85, 1.18), shift=0.05, min_visible=0.5),
        dict(name="flip"),
        dict(name="color_jitter"),
    )
    config.train.ema = 0.99
    config.optimizer.update(name="muon", learning_rate=0.02, weight_decay=0.02)


def mobilenet_v2(config: ConfigDict) -> None:
    small(config)
    model = config.model
    model.backbone = dict(name="mobilenet_v2")
    model.neck = dict(name="fpn_lite", channels=96, extra_levels=1)
    model.head = dict(
        name="shared", channels=96, depth=2, separable=True, one_tower=True, activation="relu6"
    )
    config.init.backbone = "timm/mobilenetv2_100.ra_in1k"
    config.data.max_side = 320
    config.train.min_steps = 500
    config.optimizer.learning_rate = 2e-3


def ssdlite(config: ConfigDict) -> None:
    model = config.model
    model.backbone = dict(name="mobilenet_v2")
    model.features = ("c4_expanded", "c5")
    model.neck = dict(
        name="extra_layers", widths=(512, 256, 256, 128), separable=True, activation="relu6"
    )
    model.head = dict(name="separable")
    model.anchors = dict(name="ssd", min_scale=0.2, max_scale=0.95)
    model.class_loss = dict(name="softmax")
    model.mining = dict(negatives_per_positive=3)
    model.nms = dict(iou_threshold=0.6)
    config.init.backbone = "timm/mobilenetv2_100.ra_in1k"
    config.data.size = (320, 320)
    config.data.augment = (dict(name="color_jitter"), dict(name="ssd_crop"), dict(name="flip"))
    config.train.batch_size = 16
    config.train.epochs = 120


def vgg16_300(config: ConfigDict) -> None:
    """`data.path` is a VOCdevkit folder that holds 2007 and 2012."""
    model = config.model
    model.backbone = dict(name="vgg16", dilated=True)
    model.features = ("c3_normalized", "c5")
    model.neck = dict(name="extra_layers", widths=(512, 256, 256, 256), unpadded=2, norm=False)
    model.head = dict(name="plain")
    few, many = (1, 2, 1 / 2), (1, 2, 1 / 2, 3, 1 / 3)
    model.anchors = dict(
        name="ssd",
        scales=(0.1, 0.2, 0.37, 0.54, 0.71, 0.88, 1.05),
        aspect_ratios=(few, many, many, many, few, few),
        steps=tuple((step, step) for step in (8, 16, 32, 64, 100, 300)),
    )
    model.matcher = dict(name="bipartite", positive=0.5)
    model.class_loss = dict(name="softmax")
    model.mining = dict(negatives_per_positive=3, min_negatives=0)
    model.nms = dict(iou_threshold=0.45, max_detections=200)
    config.init.backbone = "timm/vgg16.tv_in1k"
    config.data.update(size=(300, 300), pixel_origin=1)
    config.data.augment = (
        dict(name="color_jitter", brightness=0.125, contrast=0.5, saturation=0.5, hue=0.05),
        dict(name="zoom_out"),
        dict(name="ssd_crop"),
        dict(name="flip"),
    )
    config.train.update(steps=120_000, batch_size=32)
    config.optimizer.update(name="sgd", learning_rate=1e-3, weight_decay=5e-4, clip_norm=0)
    config.optimizer.update(schedule="steps", drops=(2 / 3, 5 / 6), warmup=0.004)
    config.eval.protocols = ("voc07", "coco")


def torchvision(config: ConfigDict) -> None:
    vgg16_300(config)
    model = config.model
    model.backbone.update(mean=(0.48235, 0.45882, 0.40784), std=(1 / 255,) * 3)
    model.anchors.update(scales=(0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05), clip=True)
    model.matcher = dict(name="argmax")
    model.top_k = dict(per_class=400)
    config.init.backbone = ""
    config.data.update(resample="torchvision", pixel_origin=0)
    config.train.update(steps=0, batch_size=8, min_steps=500)
    config.optimizer.update(learning_rate=5e-4, clip_norm=10, warmup=0.05)
    config.eval.protocols = ("coco",)
