"""The score that a run is judged by, and early stopping.

Both follow from `metrics.jsonl`, so a resumed run needs no state of theirs. A stored config's plain
fields will do for `config`.
"""

import math
from collections.abc import Iterable, Mapping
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


def history(rows: Iterable[Mapping[str, float]], config: Fields, step: int) -> History:
    """Up to a step. What a killed run recorded past its last checkpoint will be done again."""
    key = "/".join(criterion(config))
    return {int(row["step"]): row[key] for row in rows if key in row and row["step"] <= step}


def has_stalled(scores: History, config: Fields) -> bool:
    patience, min_gain = config["train"].get("patience", 0), config["train"].get("min_gain", 0)
    best, waited = -math.inf, 0
    for score in scores.values():
        if score > best + min_gain:
            best, waited = score, 0
        else:
            waited += 1
    return 0 < patience <= waited


def is_last(step: int, scores: History, config: Fields) -> bool:
    """Whether a run with these scores takes no step after this one."""
    return step >= config["train"]["steps"] or has_stalled(scores, config)


def has_ended(workdir: Workdir, step: int) -> bool:
    """The same, by the files of a run that may be under way."""
    fields = workdir.read_config()
    return is_last(step, history(read_rows(workdir), fields, step), fields)
