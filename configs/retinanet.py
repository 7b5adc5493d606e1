"""RetinaNet (Lin et al., 2017): the SSD detector with a pyramid, shared towers and the focal loss.

configs/retinanet.py               ResNet-50, on the paper's schedule: for GPUs and a large dataset
configs/retinanet.py:resnet18      light enough for a CPU
configs/retinanet.py:torchvision   for the weights of retinanet_resnet50_fpn
"""

from ml_collections import ConfigDict

from jaxdet import sweeps
from jaxdet.config import with_variant


def get_config(variant: str = "resnet50") -> ConfigDict:
    return with_variant(variant, resnet50, resnet18, torchvision)


def sweep(variant: str = "resnet50") -> list[dict]:
    return sweeps.rates_and_seeds(get_config(variant))


def resnet50(config: ConfigDict) -> None:
    model = config.model
    model.backbone = dict(name="resnet50")
    model.features = ("c3", "c4", "c5")
    model.neck = dict(name="fpn", channels=256, extra_levels=2)
    model.head = dict(name="shared", channels=256, depth=4)
    model.anchors = dict(
        name="multiscale", scale=4.0, scales_per_octave=3, aspect_ratios=(0.5, 1.0, 2.0)
    )
    model.box_scales = (1.0, 1.0, 1.0, 1.0)
    model.matcher = dict(name="argmax", positive=0.5, negative=0.4)
    model.class_loss = dict(name="focal", alpha=0.25, gamma=2.0)
    model.box_loss = dict(name="smooth_l1", beta=1 / 9)
    model.nms = dict(iou_threshold=0.5, score_threshold=0.05)
    config.init.backbone = "timm/resnet50.a1_in1k"
    config.data.update(size=(640, 640), resize="keep_aspect")
    config.data.augment = (dict(name="scale_jitter", scales=(0.8, 1.25)), dict(name="flip"))
    config.train.update(batch_size=16, epochs=12)
    config.optimizer.update(name="sgd", learning_rate=0.01, weight_decay=1e-4)
    config.optimizer.update(schedule="steps", drops=(2 / 3, 8 / 9), warmup=0.02)


def resnet18(config: ConfigDict) -> None:
    resnet50(config)
    model = config.model
    model.backbone = dict(name="resnet18")
    model.neck = dict(name="fpn", channels=64, extra_levels=1)
    model.head = dict(name="shared", channels=64, depth=2)
    model.anchors.scale = 3.0
    config.init.backbone = "timm/resnet18.a1_in1k"
    config.data.size = ()
    config.train.update(batch_size=8, epochs=24, min_steps=500)
    config.optimizer.update(name="adamw", learning_rate=1e-3, weight_decay=0.05, schedule="cosine")


def torchvision(config: ConfigDict) -> None:
    resnet50(config)
    model = config.model
    model.style = dict(norm_epsilon=0)  # As the published weights were trained.
    model.head.norm = False
    sizes = [[int(size * 2 ** (k / 3)) for k in range(3)] for size in (32, 64, 128, 256, 512)]
    model.anchors = dict(name="rounded", sizes=sizes)
    model.matcher.force = "ties"
    model.box_loss.beta, model.normalize = 0, "image"
    model.top_k, model.nms.max_detections = dict(per_map=1000), 300
    config.data.update(size=(800, 1333), resize="shorter_side", resample="torchvision")
    config.data.augment = ("flip",)
    config.train.update(batch_size=2, min_steps=500)
    config.train.update(freeze=("backbone/stem", "backbone/layer1_*"), frozen_norm=True)
    config.optimizer.learning_rate = 0.0025
    config.eval.update(pad_to=32, batch_size=1)
