"""Whether an export finds what its model does."""

from typing import NamedTuple

import numpy as np

from jaxdet.interop.portable.function import Arrays

# Two near-equal scores may change places by rounding, and NMS then keeps other boxes.
_LEAST_SHARE = 0.95


class Tolerance(NamedTuple):
    score: float = 1e-3
    pixels: float = 0.1
    mask: float = 2.0  # Of 255, on average.


# Quantised, or in bfloat16: a value may round to the next level.
COARSE = Tolerance(score=0.05, pixels=2.0, mask=12.0)


class Agreement(NamedTuple):
    images: int
    detections: int  # Of the two, the greater number.
    same: int

    @property
    def holds(self) -> bool:
        return self.same >= _LEAST_SHARE * self.detections

    def __str__(self) -> str:
        if not self.detections:
            return f"like the model, it finds nothing in {self.images} images"
        return (
            f"{self.same} of {self.detections} detections in {self.images} images are the model's"
        )


def compare(ours: Arrays, theirs: Arrays, tolerance: Tolerance) -> Agreement:
    """Of two batches of padded detections, which are paired in any order."""
    from scipy.optimize import linear_sum_assignment  # Every command would wait for its import.

    detections = same = 0
    for image in range(len(ours["valid"])):
        a, b = (
            {name: x[image][found["valid"][image]] for name, x in found.items()}
            for found in (ours, theirs)
        )
        alike = a["labels"][:, None] == b["labels"]
        alike &= abs(a["scores"][:, None] - b["scores"]) <= tolerance.score
        for own, other in zip(a["boxes"].T, b["boxes"].T, strict=True):
            alike &= np.isclose(own[:, None], other, rtol=1e-4, atol=tolerance.pixels)
        rows, columns = linear_sum_assignment(alike, maximize=True)
        paired = alike[rows, columns]
        if "masks" in a:
            paired &= abs(a["masks"][rows] - b["masks"][columns]).mean((1, 2)) <= tolerance.mask
        detections, same = detections + max(alike.shape), same + int(paired.sum())
    return Agreement(len(ours["valid"]), detections, same)
