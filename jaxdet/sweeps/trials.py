"""From what `sweep()` yields to trials, each with a config and the name of its folder."""

import collections
import contextlib
import hashlib
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from jaxdet.config import Schema, as_plain
from jaxdet.config_files import Overrides, override
from jaxdet.errors import UserError, first_few
from jaxdet.sweeps.spaces import NAME, Fields

log = logging.getLogger(__name__)

_LONGEST = 100  # Bytes of a folder's name.


class Trial(NamedTuple):
    name: str
    fields: Fields  # Its overrides.

    def config(self, base: ConfigDict, pinned: Overrides) -> ConfigDict:
        own = {field: value for field, value in self.fields.items() if field != NAME}
        with self.blamed():
            return override(base, {**own, **pinned})

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """A mistake that is found within gets this trial's name."""
        try:
            yield
        except UserError as error:
            raise UserError(f"Trial {self.name}: {error}") from error


def _plain(value: Any) -> Any:
    """What JSON cannot hold, as NumPy and a config give it."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, ConfigDict):
        return as_plain(value)
    if hasattr(value, "__fspath__"):
        return str(value)
    raise UserError(f"A trial holds only plain data, not {value!r}.")


def fields_of(given: Any, pinned: Overrides) -> Fields:
    """Plain values by their paths, less those that the command line sets."""
    if not isinstance(given, Mapping | ConfigDict):
        raise UserError(f"sweep() must give dictionaries of overrides, not {given!r}.")
    fields: Fields = {}
    for path, value in as_plain(json.loads(json.dumps(given, default=_plain))).items():
        path = path.removeprefix("config.")
        if path in Schema.model_fields and isinstance(value, dict):  # Part of a section.
            fields |= {f"{path}.{key}": item for key, item in value.items()}
        else:
            fields[path] = value
    return {path: value for path, value in fields.items() if path not in pinned}


def in_words(value: Any) -> str:
    if isinstance(value, dict):
        items = (f"{key}={in_words(x)}" for key, x in value.items() if key != NAME)
        return f"{value.get(NAME, '')}({', '.join(items)})".removesuffix("()") or "{}"
    return f"({', '.join(map(in_words, value))})" if isinstance(value, tuple) else str(value)


def varying(trials: Sequence[Fields]) -> list[str]:
    """The fields that tell trials apart. A name stands for those that always go with it."""
    kin = collections.defaultdict(list)
    for fields in trials:
        kin[repr(fields.get(NAME))].append(fields)

    def differs(path: str, group: list[Fields]) -> bool:
        return len({repr(fields.get(path, ...)) for fields in group}) > 1

    paths = dict.fromkeys(path for fields in trials for path in fields)
    return [p for p in paths if p == NAME or any(differs(p, group) for group in kin.values())]


def short_names(paths: Sequence[str]) -> dict[str, str]:
    """The least ending of each path that says which it is."""

    def short(path: str) -> str:
        keys = path.split(".")
        endings = (".".join(keys[start:]) for start in reversed(range(len(keys))))
        others = [f".{other}" for other in paths if other != path]
        telling = (e for e in endings if e != NAME and not e[0].isdigit())
        return next((e for e in telling if not any(o.endswith(f".{e}") for o in others)), path)

    return {path: short(path) for path in paths}


def folder_name(fields: Fields, paths: Sequence[str], marked: bool = False) -> str:
    """Such as `learning_rate=0.01,seed=2`. One that is cut short, or `marked`, ends in a hash."""
    words = [
        in_words(fields[path]) if path == NAME else f"{label}={in_words(fields[path])}"
        for path, label in short_names(paths).items()
        if path in fields
    ]
    parts = (re.sub(r"[^\w.=+-]+", "_", word).replace("=_", "=").strip("_.-") for word in words)
    name = ",".join(parts) or "base"
    if marked or len(name.encode()) > _LONGEST:
        digest = hashlib.sha256(identity(fields).encode()).hexdigest()[:6]
        name = f"{name.encode()[:_LONGEST].decode(errors='ignore')}-{digest}"
    return name


def identity(fields: Fields) -> str:
    return json.dumps(fields, sort_keys=True)


def listed(given: Sequence[Any], pinned: Overrides, known: Sequence[Trial]) -> list[Trial]:
    """Each once. One that is `known` keeps its folder, however the sweep around it has changed."""
    every = [fields_of(one, pinned) for one in given]
    if fixed := sorted({path for one in given for path in fields_of(one, {})} & set(pinned)):
        log.warning("The command line sets %s, for every trial.", first_few(fixed))
    distinct = {identity(fields): fields for fields in every}
    if repeats := len(every) - len(distinct):
        log.warning("Trials that repeat another, and are left out: %d", repeats)
    paths, before = varying(every), {identity(trial.fields): trial.name for trial in known}
    names = {key: before.get(key) or folder_name(fields, paths) for key, fields in distinct.items()}
    # Some file systems ignore case.
    uses = collections.Counter(name.casefold() for name in (before | names).values())
    uses.update(("sweep.json", "results.csv", "results.png", "report.html"))
    for key in names.keys() - before.keys():
        if uses[names[key].casefold()] > 1:
            names[key] = folder_name(distinct[key], paths, marked=True)
    return [Trial(names[key], fields) for key, fields in distinct.items()]
