"""Lists of trials: grids, pairings and seeded draws; and the space of an adaptive search."""

import dataclasses
import itertools
import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from jaxdet.errors import UserError

NAME = "name"  # Beside a trial's overrides: what to call it.
MOST = 10_000  # Trials.
Fields = dict[str, Any]
# Fields with the values that each is to take; or trials, as any of these functions gives them.
Axes = Mapping[str, Iterable[Any]] | Iterable[Fields]


class Range(NamedTuple):
    low: float
    high: float
    log: bool
    is_whole: bool

    def holds(self, value: Any) -> bool:
        kinds = int if self.is_whole else (int, float)
        return isinstance(value, kinds) and self.low <= value <= self.high

    def at(self, share: float) -> float:
        low, high = (self.low - 0.5, self.high + 0.5) if self.is_whole else (self.low, self.high)
        return self.rounded(low * (high / low) ** share if self.log else low + share * (high - low))

    def rounded(self, value: float) -> float:
        """To three figures of its place in the range, so that a folder's name states it exactly."""
        scale = value if self.log else self.high - self.low
        value = round(value) if self.is_whole else round(value, 3 - math.ceil(math.log10(scale)))
        return min(max(value, self.low), self.high)


def uniform(low: float, high: float, *, whole: bool = False) -> Range:
    """Both ends may be drawn. With `whole`, only whole numbers are."""
    if not low < high:
        raise UserError(f"a range from {low} to {high} is empty.")
    kind = int if whole else float
    return Range(kind(low), kind(high), False, whole)


def log_uniform(low: float, high: float, *, whole: bool = False) -> Range:
    if low <= 0:
        raise UserError(f"log_uniform needs ends above 0, not {low}.")
    return uniform(low, high, whole=whole)._replace(log=True)


def values_of(field: str, values: Any) -> list[Any]:
    if isinstance(values, Range):
        raise UserError(f"{field}: a range is for random and search. Give a list of values.")
    is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping | set)
    if not is_list or not (items := list(values)):
        raise UserError(f"{field}: give a list of one or more values, not {values!r}.")
    return items


def _axes(groups: Sequence[Axes]) -> list[list[Fields]]:
    axes = []
    for group in groups:
        if isinstance(group, Mapping):
            axes += [[{key: x} for x in values_of(key, values)] for key, values in group.items()]
        else:
            axes.append(values_of("A list of trials", group))
    return axes


def _merged(parts: Sequence[Fields]) -> Fields:
    trial: Fields = {}
    for field, value in (item for part in parts for item in part.items()):
        if field in trial and field != NAME:
            raise UserError(f"{field} is swept twice.")
        trial[field] = f"{trial[field]}-{value}" if field in trial else value
    return trial


def product(*groups: Axes) -> list[Fields]:
    """Every combination. The last field changes fastest."""
    axes = _axes(groups)
    check_count(math.prod(map(len, axes)))
    return list(map(_merged, itertools.product(*axes)))


def zipped(*groups: Axes) -> list[Fields]:
    """The first values together, then the second ones, and so on."""
    axes = _axes(groups)
    if len(lengths := {*map(len, axes)}) > 1:
        raise UserError(f"zipped needs lists of one length, and these have {sorted(lengths)}.")
    return list(map(_merged, zip(*axes, strict=True)))


def named(**trials: Fields) -> list[Fields]:
    """Trials that change several fields at once, each under a name of its own."""
    return [{NAME: name, **fields} for name, fields in trials.items()]


def random(space: Mapping[str, Range | Iterable[Any]], trials: int, seed: int = 0) -> list[Fields]:
    """Draws from ranges and lists. More trials or more fields leave the earlier draws alone."""

    def draws(field: str, choices: Any) -> list[Any]:
        shares = np.random.default_rng([seed, zlib.crc32(field.encode())]).random(trials).tolist()
        if isinstance(choices, Range):
            return list(map(choices.at, shares))
        values = values_of(field, choices)
        return [values[int(share * len(values))] for share in shares]

    check_count(trials)
    return zipped({field: draws(field, choices) for field, choices in space.items()})


def rates_and_seeds(config: ConfigDict) -> list[Fields]:
    """The first sweep to try: a third of a config's rate, that rate and thrice it, twice each."""
    rates = [float(f"{config.optimizer.learning_rate * factor:.2g}") for factor in (1 / 3, 1, 3)]
    return product({"optimizer.learning_rate": rates, "seed": (0, 1)})


@dataclasses.dataclass(frozen=True)
class Search:
    """Optuna draws each trial by the scores of those before, and ends the hopeless ones early.

    Attributes:
        space: A range or a list for each field.
        startup: So many trials come first that are drawn at random, and run to their end.
        prune: Whether a trial ends when its best score is under the others' median at that step.
    """

    space: Mapping[str, Range | Sequence[Any]]
    trials: int
    seed: int = 0
    startup: int = 5
    prune: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.space, Mapping):
            raise UserError("search takes a dictionary of fields, each with a range or a list.")
        for name in ("trials", "seed", "startup"):
            if not isinstance(value := getattr(self, name), int) or value < 0:
                raise UserError(f"search: {name} is {value!r}. Give a whole number from 0.")
        check_count(self.trials)


def check_count(trials: int) -> None:
    if not 0 < trials <= MOST:
        count = "more" if trials > 0 else "none"
        raise UserError(f"A sweep has from 1 to {MOST:,} trials, and this has {count}.")
