"""Choosing variables by pattern, and holding the chosen ones still.

A variable's name is its path without its collection, such as `backbone/stem/conv/kernel`. A pattern
is a shell-style one, and covers all that lies under what it matches: `backbone`, `*/bias`.
"""

import fnmatch
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import flax.linen as nn
from flax import traverse_util
from ml_collections import ConfigDict

from jaxdet.errors import UserError, suggest
from jaxdet.nets.layers import BatchNorm
from jaxdet.structs import Detector, Variables

Path = tuple[str, ...]


def _prefixes(path: Path) -> list[str]:
    return ["/".join(path[:end]) for end in range(1, len(path) + 1)]


def matches(pattern: str, path: Path) -> bool:
    return bool(fnmatch.filter(_prefixes(path), pattern.strip("/")))


def check_patterns(field: str, patterns: Iterable[str], paths: Iterable[Path]) -> None:
    """A pattern that matches nothing is a slip, which would otherwise pass in silence."""
    paths = list(paths)
    for pattern in patterns:
        if not any(matches(pattern, path) for path in paths):
            depth = 1 + pattern.strip("/").count("/")
            names = dict.fromkeys("/".join(path[:depth]) for path in paths)
            raise UserError(f"{field}: '{pattern}' matches no variable. {suggest(pattern, names)}")


def by_pattern(field: str, rules: Sequence[tuple[str, Any]], params: Variables) -> dict[Any, Any]:
    """For each parameter that a rule's pattern matches, the value of the first such rule."""
    paths = traverse_util.flatten_dict(params)
    check_patterns(field, (pattern for pattern, _ in rules), paths)
    return {path: x for pattern, x in reversed(rules) for path in paths if matches(pattern, path)}


def _is_held(train: ConfigDict, norm: Path) -> bool:
    """Whether a batch norm keeps its statistics. It does if nothing in it is left to learn."""
    return train.frozen_norm or all(
        any(matches(pattern, (*norm, leaf)) for pattern in train.freeze)
        for leaf in ("scale", "bias")
    )


def frozen_paths(train: ConfigDict, variables: Variables) -> set[Path]:
    """The variables, with their collections, that `train.freeze` and `frozen_norm` hold still."""
    paths = list(traverse_util.flatten_dict(variables))
    params = [path for path in paths if path[0] == "params"]
    check_patterns("train.freeze", train.freeze, (path[1:] for path in params))
    norms = {path[1:-1] for path in paths if (path[0], path[-1]) == ("batch_stats", "mean")}
    held = {norm for norm in norms if _is_held(train, norm)}
    frozen = {path for path in paths if path[1:-1] in held}
    frozen |= {path for path in params if any(matches(one, path[1:]) for one in train.freeze)}
    if params and frozen.issuperset(params):
        raise UserError("train.freeze covers every parameter, which leaves nothing to train.")
    return frozen


def with_frozen_norms(detector: Detector, train: ConfigDict) -> Detector:
    """A detector whose frozen batch norms use their stored statistics in training too."""

    def hold(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
        module = context.module
        if context.method_name == "__call__" and isinstance(module, BatchNorm | nn.BatchNorm):
            is_ours = isinstance(module, BatchNorm)
            if _is_held(train, module.path):
                return call(args[0], False) if is_ours else call(args[0], use_running_average=True)
        return call(*args, **kwargs)

    def apply(*args: Any, **kwargs: Any) -> tuple[Any, Variables]:
        with nn.intercept_methods(hold):
            return detector.apply(*args, **kwargs)

    return detector._replace(apply=apply) if train.freeze or train.frozen_norm else detector
