"""How often each image comes in an epoch: repeat-factor sampling (Gupta et al., 2019)."""

import numpy as np

from jaxdet.data.dataset import Dataset


def repeat_factors(dataset: Dataset, threshold: float) -> np.ndarray:
    """For each image, `sqrt(threshold / share of images)` of its rarest class, and at least 1."""
    factors = np.ones(len(dataset))
    if threshold:
        objects, (images, _) = dataset.objects.compress(~dataset.ignored), dataset.class_counts()
        shares = images[objects["label"]] / len(dataset)
        np.maximum.at(factors, objects["image"], np.sqrt(threshold / shares))
    return factors


class Epoch:
    """An image has a slot for each whole unit of its factor. The fractions share the other slots.

    So every epoch has the same length, and a step's images follow from its number.
    """

    def __init__(self, factors: np.ndarray) -> None:
        """An image whose factor is 0 never comes."""
        fractions, wholes = np.modf(factors)
        self._certain = np.repeat(np.arange(len(factors)), wholes.astype(int))
        self._edges = fractions.cumsum()
        self._shared = round(self._edges[-1])

    def __len__(self) -> int:
        return len(self._certain) + self._shared

    def image(self, slot: int, rng: np.random.Generator) -> int:
        if slot < len(self._certain):
            return int(self._certain[slot])
        point = (slot - len(self._certain) + rng.random()) / self._shared * self._edges[-1]
        return int(np.searchsorted(self._edges, point))
