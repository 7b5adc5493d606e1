"""FCOS, an anchor-free detector. By default, a small one that learns from scratch on a CPU.

configs/fcos.py:resnet50   on the paper's schedule: for GPUs and a large dataset
"""

from ml_collections import ConfigDict

from jaxdet import sweeps
from jaxdet.config import with_variant


def get_config(variant: str = "small") -> ConfigDict:
    return with_variant(variant, small, resnet50)


def sweep(variant: str = "small") -> list[dict]:
    return sweeps.rates_and_seeds(get_config(variant))


def small(config: ConfigDict) -> None:
    model = config.model
    model.name = "fcos"
    model.backbone = dict(name="small")
    model.neck = dict(name="fpn", channels=32, extra_levels=0, smooth=0)
    model.head = dict(name="shared", channels=32, depth=1, kernel_size=1, one_tower=True)
    model.reach = 4.0
    model.box_weight = 2.0
    config.data.augment = (
        dict(name="scale_jitter", scales=(0.85, 1.18), shift=0.05, min_visible=0.5),
        dict(name="flip"),
        dict(name="color_jitter"),
    )
    config.train.ema = 0.99
    config.optimizer.update(name="muon", learning_rate=0.02, weight_decay=0.02)
    config.eval.threshold = 0.45  # A score is the root of a product.


def resnet50(config: ConfigDict) -> None:
    """With batch norm in the towers, where the paper has group norm."""
    model = config.model
    model.name = "fcos"
    model.backbone = dict(name="resnet50")
    model.neck = dict(name="fpn", channels=256, extra_levels=2)
    model.head = dict(name="shared", channels=256, depth=4)
    config.init.backbone = "timm/resnet50.a1_in1k"
    config.data.update(size=(800, 1333), resize="shorter_side")
    config.train.update(batch_size=16, epochs=12)
    config.optimizer.update(name="sgd", learning_rate=0.01, weight_decay=1e-4)
    config.optimizer.update(schedule="steps", drops=(2 / 3, 8 / 9), warmup=0.01)
    config.eval.threshold = 0.45
