"""Conventions that data, detectors and scoring share. Unlike `structs`, they need no JAX."""

from collections.abc import Collection

ANY_CLASS = -1  # The label of an ignore region that holds for every class.
# The ids of COCO's 80 classes. Ten others were never annotated.
COCO_IDS = tuple(sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}))

# Darknet lists COCO's classes with six of them spelt as in Pascal VOC.
_SPELLINGS = {
    "aeroplane": "airplane",
    "diningtable": "dining table",
    "motorbike": "motorcycle",
    "pottedplant": "potted plant",
    "sofa": "couch",
    "tvmonitor": "tv",
}
_SPELLINGS |= {coco: darknet for darknet, coco in _SPELLINGS.items()}


def respelt(names: Collection[str], like: Collection[str]) -> dict[str, str]:
    """The names that another list has only in their other spelling, and that spelling."""
    return {
        name: other
        for name, other in _SPELLINGS.items()
        if name in names and other in like and name not in like and other not in names
    }


def detection_limit(objects: int) -> int:
    """The detections to keep where images hold up to so many objects: the next whole hundred."""
    return max(100, -(-objects // 100) * 100)
