"""How many classes foreign weights have, and names for them: the files hold only numbers."""

import collections
import logging
import math
from collections.abc import Mapping, Sequence

import numpy as np

log = logging.getLogger(__name__)


def class_columns(arrays: Mapping[str, np.ndarray], is_two_stage: bool) -> int:
    """The logits of each anchor or region, a background's included. 0: there is no such layer."""
    for level in ("", "0"):  # A head that all maps share, or the first map's own.
        logits, codes = (arrays.get(f"params/head/{x}{level}/bias") for x in ("class", "box"))
        if logits is not None and codes is not None:
            anchors = 1 if is_two_stage else max(math.ceil(codes.size / 4), 1)
            return logits.size // anchors
    return 0


def unnamed(labels: range) -> tuple[str, ...]:
    log.warning("The weights do not name their classes, so they are numbers. Give --names.")
    return tuple(map(str, labels))


def distinct(names: Sequence[str]) -> tuple[str, ...]:
    """A name that repeats, such as `N/A`, gains its label."""
    counts = collections.Counter(names)
    return tuple(name if counts[name] == 1 else f"{name} {i}" for i, name in enumerate(names))
