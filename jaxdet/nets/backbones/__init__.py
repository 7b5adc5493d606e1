"""Backbones map images to named feature maps, each with its stride."""

import functools

from jaxdet.nets.backbones.base import Backbone, FeatureMap
from jaxdet.nets.backbones.inception import InceptionV2
from jaxdet.nets.backbones.mobilenet import MobileNetV1, MobileNetV2
from jaxdet.nets.backbones.resnet import ResNet
from jaxdet.nets.backbones.small import Small
from jaxdet.nets.backbones.vgg import VGG16
from jaxdet.parts import Parts

BACKBONES = Parts(
    small=Small,
    mobilenet_v1=MobileNetV1,
    mobilenet_v2=MobileNetV2,
    resnet18=functools.partial(ResNet, depth=18),
    resnet34=functools.partial(ResNet, depth=34),
    resnet50=functools.partial(ResNet, depth=50),
    resnet101=functools.partial(ResNet, depth=101),
    resnet152=functools.partial(ResNet, depth=152),
    inception_v2=InceptionV2,
    vgg16=VGG16,
)

__all__ = ["BACKBONES", "Backbone", "FeatureMap"]
