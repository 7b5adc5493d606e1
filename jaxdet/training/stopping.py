"""The score that a run is judged by, and early stopping.

Both follow from `metrics.jsonl`, so a resumed run needs no state of theirs. A stored config's plain
fields will do for `config`.
"""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

from ml_collections import ConfigDict

from jaxdet import evaluation
from jaxdet.config import protocols_of
from jaxdet.training.journal import read_rows
from jaxdet.training.workdir import Workdir

History = dict[int, float]  # Scores by step, in order.
Fields: TypeAlias = ConfigDict | Mapping[str, Any]


def criterion(config: Fields) -> tuple[str, str]:
    """The first evaluation split, and the first protocol's figure."""
    return config["data"]["eval_splits"][0], evaluation.protocol(protocols_of(config)[0]).headline


def history(workdir: Workdir, config: Fields, step: int) -> History:
    """Up to a step. What a killed run recorded past its last checkpoint will be done again."""
    key = "/".join(criterion(config))
    rows = (row for row in read_rows(workdir) if key in row and row["step"] <= step)
    return {int(row["step"]): row[key] for row in rows}


def has_stalled(scores: History, config: Fields) -> bool:
    best, waited, train = -math.inf, 0, config["train"]
    for score in scores.values():
        best, waited = (score, 0) if score > best + train.get("min_gain", 0) else (best, waited + 1)
    return 0 < train.get("patience", 0) <= waited


def has_ended(workdir: Workdir, step: int) -> bool:
    """Whether the run there takes no step after this one."""
    fields = workdir.read_config()
    return step >= fields["train"]["steps"] or has_stalled(history(workdir, fields, step), fields)
