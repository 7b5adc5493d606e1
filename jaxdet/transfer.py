"""Putting stored weights into a model: all of them, or those that fit a new task."""

import collections
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from flax import traverse_util

from jaxdet.conventions import respelt
from jaxdet.errors import UserError, first_few
from jaxdet.nets.quantization import is_range
from jaxdet.structs import Tensor, Variables

log = logging.getLogger(__name__)

Shapes = Mapping[str, tuple[int, ...]]


class Weights(NamedTuple):
    origin: str  # For messages.
    variables: Variables
    class_names: tuple[str, ...]
    advice: str = "A trained model's architecture cannot be overridden."  # If they do not fit.
    sources: Mapping[str, str] | None = None  # A foreign file's own name for each array.


def _flat(variables: Variables) -> dict[str, Tensor]:
    return traverse_util.flatten_dict(variables, sep="/")


def shapes(variables: Variables) -> dict[str, tuple[int, ...]]:
    return {name: tuple(x.shape) for name, x in _flat(variables).items()}


def _title(weights: Weights, name: str) -> str:
    """An array's name in a foreign file, and ours where it has been given one."""
    if not (source := (weights.sources or {}).get(name)):
        return name
    return source if name.endswith(source) else f"{source} (as {name})"


def _misfits(weights: Weights, variables: Variables) -> list[str]:
    """Wrong shapes and strange arrays first, since they say most about the weights."""
    found, wanted = shapes(weights.variables), shapes(variables)
    names = [name for name in {**wanted, **found} if found.get(name) != wanted.get(name)]
    return [
        f"{_title(weights, name)} is {found.get(name, 'absent')}, not {wanted.get(name, 'absent')}"
        for name in sorted(names, key=lambda name: (name not in found, name not in wanted))
    ]


def check_fit(weights: Weights, variables: Variables) -> None:
    """Stop, unless the weights are exactly the arrays of a model."""
    if misfits := _misfits(weights, variables):
        listing = "".join(f"  {text}\n" for text in misfits[:3])
        more = f"  and {len(misfits) - 3} more\n" if len(misfits) > 3 else ""
        fault = f"The weights in {weights.origin} do not fit the config"
        raise UserError(f"{fault}:\n{listing}{more}{weights.advice}")


def only(variables: Variables, like: Variables) -> Variables:
    """Without the arrays that `like` has no place for."""
    names = _flat(like)
    kept = {name: array for name, array in _flat(variables).items() if name in names}
    return traverse_util.unflatten_dict(kept, sep="/")


def averaged(several: Sequence[Variables]) -> Variables:
    """The mean of each array, batch-norm statistics included."""
    if len(several) == 1:
        return several[0]
    return jax.tree.map(lambda *x: np.mean(x, 0, dtype=float).astype(x[0].dtype), *several)


def mean_weights(several: Sequence[Weights]) -> Weights:
    """Of files, which must hold the same network and classes."""
    first, *others = several
    for other in others:
        is_alike = shapes(other.variables) == shapes(first.variables)
        if not is_alike or other.class_names != first.class_names:
            raise UserError(f"{other.origin} and {first.origin} are not weights of one network.")
    return first._replace(variables=averaged([x.variables for x in several]))


def _by_class(
    fresh: Tensor, stored: Tensor, groups: int, ours: Sequence[str], theirs: Sequence[str]
) -> np.ndarray | None:
    """The last axis is some groups, each of a few leading columns and then one for every class."""
    leading = fresh.shape[-1] // groups - len(ours)
    if stored.shape != (*fresh.shape[:-1], groups * (leading + len(theirs))):
        return None
    places = {name: place for place, name in enumerate(theirs, leading)}
    pairs = [(column, column) for column in range(leading)]
    pairs += [(column, places[name]) for column, name in enumerate(ours, leading) if name in places]
    merged = np.array(fresh).reshape(*fresh.shape[:-1], groups, -1)
    target, source = np.array(pairs, int).reshape(-1, 2).T
    merged[..., target] = np.reshape(stored, (*fresh.shape[:-1], groups, -1))[..., source]
    return merged.reshape(fresh.shape) if pairs else None


def transfer(
    fresh: Variables, class_names: Sequence[str], weights: Weights, with_one_more: Shapes
) -> Variables:
    """The stored arrays that have a place in `fresh`: those of the same name and shape.

    An array that is longer in a model `with_one_more` class has columns by class. It takes those of
    the classes whose names the weights know.
    """
    spellings = respelt(weights.class_names, class_names)
    weights = weights._replace(class_names=tuple(spellings.get(n, n) for n in weights.class_names))
    ours, theirs, outcomes = _flat(fresh), _flat(weights.variables), {}
    is_same_task = tuple(class_names) == weights.class_names
    for name, array in ours.items():
        stored, outcome = theirs.get(name), "loaded"
        groups = array.ndim and with_one_more.get(name, array.shape)[-1] - array.shape[-1]
        if stored is not None and groups and not is_same_task:
            stored = _by_class(array, stored, groups, class_names, weights.class_names)
            outcome = "by class"
        if stored is None or stored.shape != array.shape:
            outcomes[name] = "fresh"
        else:
            ours[name], outcomes[name] = stored.astype(array.dtype), outcome
    if "loaded" not in outcomes.values():
        raise UserError(
            f"init.checkpoint: no array in {weights.origin} fits this model: "
            f"{first_few(_misfits(weights, fresh), 3)}."
        )
    if weights.sources:  # With another backbone, the little that fits is an accident.
        shared = [name for name in ours.keys() & theirs.keys() if name.split("/")[1] == "backbone"]
        if any(outcomes[name] == "fresh" for name in shared):
            check_fit(weights, fresh)
    _tell_of_arrays(weights, outcomes)
    if not is_same_task:
        _tell_of_classes(class_names, weights.class_names)
    taken = {name: array for name, array in ours.items() if outcomes[name] != "fresh"}
    return traverse_util.unflatten_dict(taken, sep="/")


def _tell_of_arrays(weights: Weights, outcomes: Mapping[str, str]) -> None:
    stored = shapes(weights.variables)
    skipped = [name for name in stored if outcomes.get(name, "fresh") == "fresh"]
    log.info("Starting from %s.\n%s", weights.origin, _table(outcomes, skipped))
    # Quantisation's ranges are soon learnt.
    if fresh := [name for name in outcomes if outcomes[name] == "fresh" and not is_range((name,))]:
        log.warning("Arrays that start fresh: %s", first_few(fresh))
    if skipped:
        listed = [f"{_title(weights, name)} {stored[name]}" for name in skipped]
        log.warning("Stored arrays that are skipped: %s", first_few(listed))


def _tell_of_classes(ours: Sequence[str], theirs: Sequence[str]) -> None:
    known = set(theirs)
    if kept := [name for name in ours if name in known]:
        log.info("Classes that keep their weights: %s", first_few(kept, 10))
    if fresh := [name for name in ours if name not in known]:
        log.info("Classes that start fresh: %s", first_few(fresh, 10))


def _table(outcomes: Mapping[str, str], skipped: Sequence[str]) -> str:
    """The arrays of each part of the network, counted by what became of them."""
    pairs = [*outcomes.items(), *((name, "skipped") for name in skipped)]
    counts = collections.Counter((name.split("/")[1], outcome) for name, outcome in pairs)
    parts = sorted({part for part, _ in counts})
    columns = "loaded", "by class", "fresh", "skipped"
    rows: list[list] = [
        ["", *columns],
        *([part, *(counts[part, c] for c in columns)] for part in parts),
    ]
    width = max(map(len, parts))
    return "\n".join(f"  {row[0]:{width}}" + "".join(f"{x:>10}" for x in row[1:]) for row in rows)
