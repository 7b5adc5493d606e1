"""Mask R-CNN: a variant of `faster_rcnn.py`, with a mask head. The default learns on a CPU.

configs/mask_rcnn.py:resnet18_fpn   starts from ImageNet; the one to use for photographs on a CPU
configs/mask_rcnn.py:resnet50_fpn   Detectron2's 1x recipe for COCO
configs/mask_rcnn.py:torchvision    for the weights of maskrcnn_resnet50_fpn
"""

from ml_collections import ConfigDict

from jaxdet import sweeps
from jaxdet.config import with_variant
from jaxdet.config_files import load_config


def get_config(variant: str = "small") -> ConfigDict:
    return with_variant(variant, small, resnet18_fpn, resnet50_fpn, torchvision)


def sweep(variant: str = "small") -> list[dict]:
    return sweeps.rates_and_seeds(get_config(variant))


def _extend(config: ConfigDict, variant: str) -> None:
    config.update(load_config(f"faster_rcnn:{variant}").to_dict())
    config.model.name = "mask_rcnn"
    config.data.masks = True


def small(config: ConfigDict) -> None:
    _extend(config, "small")
    config.model.mask_pooler = dict(name="roi_align", size=14, samples=1)
    config.model.mask_head = dict(name="conv", channels=32, depth=2)


def resnet18_fpn(config: ConfigDict) -> None:
    _extend(config, "resnet18_fpn")
    config.model.mask_pooler = dict(name="roi_align", size=14, samples=1)
    config.model.mask_head = dict(name="conv", channels=64, depth=2)


def resnet50_fpn(config: ConfigDict) -> None:
    _extend(config, "resnet50_fpn")


def torchvision(config: ConfigDict) -> None:
    _extend(config, "torchvision")
    config.model.mask_pooler = dict(name="roi_align", size=14, aligned=False)
    config.data.mask_side = 224  # Its targets are cut from masks at the size of the image.
