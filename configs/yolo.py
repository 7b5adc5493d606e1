"""YOLO. By default, a small YOLOv2 that learns from scratch in minutes on a CPU.

configs/yolo.py:v2        Redmon and Farhadi (2017), at 608 pixels, on the COCO schedule
configs/yolo.py:v2_tiny
configs/yolo.py:v3        Redmon and Farhadi (2018)
configs/yolo.py:v3_tiny

The four have the layers of Darknet's cfg files, in their order, and so take their weights.
"""

from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from jaxdet import sweeps
from jaxdet.config import with_variant

Layer = dict[str, Any]

POOL = dict(name="maxpool", size=2, stride=2)
UPSAMPLE = dict(name="upsample", stride=2)
PREDICT = dict(name="convolutional", filters=0, activation="linear")  # As wide as the data needs.


def get_config(variant: str = "small") -> ConfigDict:
    return with_variant(variant, small, v2, v2_tiny, v3, v3_tiny)


def sweep(variant: str = "small") -> list[dict]:
    return sweeps.rates_and_seeds(get_config(variant))


def conv(filters: int, size: int = 3, stride: int = 1, pad: bool = True) -> Layer:
    window = dict(size=size, stride=stride, pad=pad)
    return (
        dict(name="convolutional", filters=filters, batch_normalize=True, activation="leaky")
        | window
    )


def route(*layers: int) -> Layer:
    return dict(name="route", layers=layers)


def squeezed(filters: int, count: int) -> list[Layer]:
    """3x3 convolutions, with a 1x1 of half the width between each two."""
    return [conv(filters), *[conv(filters // 2, 1), conv(filters)] * (count - 1)]


def passthrough(back: int, filters: int) -> list[Layer]:
    """Joins a map of twice the resolution, so many layers back, to the last one."""
    return [route(-back), conv(filters, 1), dict(name="reorg", stride=2), route(-1, -4)]


def region(anchors: Sequence[tuple[float, float]], **changes: Any) -> list[Layer]:
    rules = dict(softmax=True, bias_match=True, rescore=True, thresh=0.6, object_scale=5)
    return [PREDICT, dict(name="region", anchors=anchors) | rules | changes]


def scale(anchors: Sequence[tuple[float, float]], *mask: int) -> list[Layer]:
    return [PREDICT, dict(name="yolo", anchors=anchors, mask=mask, ignore_thresh=0.7)]


def small(config: ConfigDict) -> None:
    config.model.name = "yolo"
    config.model.layers = (
        conv(24, size=4, stride=4, pad=False),
        *(conv(48, stride=2), conv(48)),
        *(conv(96, stride=2), *squeezed(96, 2)),
        *(conv(128, stride=2), *squeezed(128, 2), conv(64, 1), UPSAMPLE, route(-1, 6)),
        *passthrough(12, 8),
        conv(96),
        *region([(1.5, 1.5), (4, 4), (9, 9)]),
    )
    for layer in config.model.layers:  # Smooth, so that rounding cannot tip a gradient.
        layer.update({"activation": "swish"} if layer.get("batch_normalize") else {})
    config.data.augment = (
        dict(name="scale_jitter", scales=(0.85, 1.18), shift=0.05, min_visible=0.5),
        dict(name="flip"),
        dict(name="color_jitter"),
    )
    config.data.multiscale.update(factors=(0.92, 1.08), final_share=0.2)
    config.train.update(min_steps=800, ema=0.99)
    config.optimizer.update(name="muon", learning_rate=0.02, weight_decay=0.02)


def _darknet(config: ConfigDict, side: int, jitter: float, subdivisions: int) -> None:
    """How pjreddie's Darknet trains on COCO, and runs."""
    config.model.update(name="yolo", fork="pjreddie")
    config.model.style = dict(norm_momentum=0.99, norm_unbiased=True, norm_outer_epsilon=1e-6)
    config.data.update(size=(side, side), resize="letterbox", resample="darknet")
    config.data.augment = (dict(name="jitter", amount=jitter), "distort", "flip")
    config.data.multiscale.update(sides=(320, 608), final="largest", final_steps=200)
    config.train.update(steps=500_200, batch_size=64, accumulate=subdivisions)
    config.optimizer.update(name="sgd", learning_rate=1e-3, weight_decay=5e-4, clip_norm=0)
    config.optimizer.update(schedule="steps", drops=(0.8, 0.9))
    config.eval.threshold = 0.5


_V2_ANCHORS = (
    *((0.57273, 0.677385), (1.87446, 2.06253), (3.33843, 5.47434)),
    *((7.88282, 3.52778), (9.77052, 9.16828)),
)
_TINY = (
    *(layer for filters in (16, 32, 64, 128, 256) for layer in (conv(filters), POOL)),
    *(conv(512), POOL | dict(stride=1), conv(1024)),
)


def v2(config: ConfigDict) -> None:
    _darknet(config, side=608, jitter=0.3, subdivisions=8)
    layers = [conv(32)]
    for filters, count in (64, 1), (128, 2), (256, 2), (512, 3), (1024, 3):  # Darknet-19.
        layers += [POOL, *squeezed(filters, count)]
    layers += [conv(1024), conv(1024), *passthrough(9, 64), conv(1024)]
    config.model.layers = (*layers, *region(_V2_ANCHORS))


def v2_tiny(config: ConfigDict) -> None:
    _darknet(config, side=416, jitter=0.2, subdivisions=2)
    config.model.layers = (*_TINY, conv(512), *region(_V2_ANCHORS, rescore=False))


def v3(config: ConfigDict) -> None:
    _darknet(config, side=608, jitter=0.3, subdivisions=16)
    anchors = [(10, 13), (16, 30), (33, 23), (30, 61), (62, 45), (59, 119)]
    anchors += [(116, 90), (156, 198), (373, 326)]
    layers, add = [conv(32)], dict(name="shortcut", source=-3)
    for filters, count in (64, 1), (128, 2), (256, 8), (512, 8), (1024, 4):  # Darknet-53.
        layers += [conv(filters, stride=2), *[conv(filters // 2, 1), conv(filters), add] * count]
    layers += [conv(512, 1), *squeezed(1024, 3), *scale(anchors, 6, 7, 8)]
    for width, finer, mask in (256, 61, (3, 4, 5)), (128, 36, (0, 1, 2)):
        layers += [route(-4), conv(width, 1), UPSAMPLE, route(-1, finer)]
        layers += [conv(width, 1), *squeezed(2 * width, 3), *scale(anchors, *mask)]
    config.model.layers = tuple(layers)


def v3_tiny(config: ConfigDict) -> None:
    _darknet(config, side=416, jitter=0.3, subdivisions=2)
    anchors = [(10, 14), (23, 27), (37, 58), (81, 82), (135, 169), (344, 319)]
    config.model.layers = (
        *(*_TINY, conv(256, 1), conv(512), *scale(anchors, 3, 4, 5)),
        *(route(-4), conv(128, 1), UPSAMPLE, route(-1, 8), conv(256), *scale(anchors, 0, 1, 2)),
    )
