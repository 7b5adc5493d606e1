"""What a run compiles, and which runs can share it."""

import copy
import json
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from jaxdet.config import as_plain
from jaxdet.inference import Model
from jaxdet.training.optimizer import NUMBERS
from jaxdet.training.step import make_step
from jaxdet.user_code import is_import_path

_KEPT = 4  # Programs. Each may hold hundreds of megabytes.


class Program(NamedTuple):
    model: Model  # With no variables yet.
    step: Any

    @classmethod
    def of(cls, config: ConfigDict) -> "Program":
        model = Model(config, {})
        return cls(model, make_step(config, model.detector))


def signature(config: ConfigDict) -> str:
    """Equal for configs that differ only in what the state holds: the seed, and `NUMBERS`."""
    fields = as_plain(config)
    # A user's own detector sees the whole config, and may read anything in it.
    if not is_import_path(config.model.name):
        fields["optimizer"] |= dict.fromkeys(NUMBERS)
        if config.optimizer.policy.kind != "random":
            fields["seed"] = fields["data"]["fingerprint"] = None
    return json.dumps(fields)


class Programs:
    """The last few, for runs that follow one another."""

    def __init__(self) -> None:
        self._recent: dict[str, Program] = {}

    def of(self, config: ConfigDict) -> Program:
        key = signature(config)
        program = self._recent.pop(key, None) or Program.of(config)
        self._recent = dict([*self._recent.items(), (key, program)][-_KEPT:])
        model = copy.copy(program.model)
        model.config = config
        return Program(model, program.step)
