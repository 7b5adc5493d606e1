"""How a config names a part: `dict(name="fpn", channels=128)` is a call with its settings.

A part's settings are its keyword-only parameters, so its signature is the one place that states
their names, types, ranges and defaults. A name with a dot is an import path into the user's code.
"""

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import pydantic
from ml_collections import ConfigDict

from jaxdet.errors import UserError, suggest
from jaxdet.user_code import import_named, is_import_path

Count = Annotated[int, pydantic.Field(gt=0)]
Natural = Annotated[int, pydantic.Field(ge=0)]
Positive = Annotated[float, pydantic.Field(gt=0)]
NonNegative = Annotated[float, pydantic.Field(ge=0)]
Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]
Decay = Annotated[float, pydantic.Field(ge=0, lt=1)]
Positives = Annotated[tuple[Positive, ...], pydantic.Field(min_length=1)]


def as_tuple(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return value
    return () if value == "" else (value,)


def _as_pairs(value: Any, example: str = "class names, as in a=b,c=d") -> Any:
    """From a dictionary, from pairs, or from `a=b` texts."""
    items = value.items() if isinstance(value, Mapping) else as_tuple(value)
    pairs = [[side.strip() for side in i.split("=")] if isinstance(i, str) else i for i in items]
    if not all(isinstance(p, tuple | list) and len(p) == 2 and "" not in p for p in pairs):
        raise ValueError(f"give pairs of {example}")
    return pairs


OneOrMany = pydantic.BeforeValidator(as_tuple)
Names = Annotated[tuple[str, ...], OneOrMany]
Pairs = Annotated[tuple[tuple[str, str], ...], pydantic.BeforeValidator(_as_pairs)]
Files = Annotated[
    tuple[tuple[str, str], ...],
    pydantic.BeforeValidator(lambda v: _as_pairs(v, "a split and a file, as in val=a.record")),
]
Factors = Annotated[
    tuple[tuple[str, NonNegative], ...],
    pydantic.BeforeValidator(lambda v: _as_pairs(v, "a pattern and a factor, as in backbone=0.1")),
]
PathText = Annotated[
    str, pydantic.BeforeValidator(lambda p: os.fspath(p) if isinstance(p, os.PathLike) else p)
]


class Settings(pydantic.BaseModel):
    """The schema of a config section: its fields, their defaults and what they may hold."""

    model_config = pydantic.ConfigDict(
        extra="forbid", validate_default=True, allow_inf_nan=False, defer_build=True
    )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_fields(cls, values: Any) -> Any:
        for field in values if isinstance(values, dict) else ():
            if field not in cls.model_fields:
                hint = suggest(str(field), cls.model_fields) if cls.model_fields else ""
                raise ValueError(f"there is no field '{field}'. {hint}")
        return values


def explain(error: pydantic.ValidationError, owner: str) -> str:
    """Its first fault, in one line."""
    fault = error.errors()[0]
    place = ".".join([owner, *(str(key) for key in fault["loc"] if "[" not in str(key))])
    if fault["type"] == "value_error":
        return f"{place}: {fault['ctx']['error']}"
    if fault["type"] == "missing":
        return f"{place} needs a value."
    return f"{place} is {fault['input']!r}. {fault['msg'].replace('Input should', 'It should')}."


class Parts:
    """The built-in choices for one role, such as the backbone."""

    def __init__(self, **choices: Callable[..., Any]) -> None:
        self.choices = choices
        # In a schema, `Annotated[Any, NECKS.check]` makes a field one of these parts.
        self.check = pydantic.BeforeValidator(self.complete)

    def find(self, name: str) -> Callable[..., Any]:
        if is_import_path(name):
            if not callable(part := import_named(name)):
                raise UserError(f"'{name}' is not a function or a class")
            return part
        if name not in self.choices:
            raise UserError(f"'{name}' is unknown. {suggest(name, self.choices)}")
        return self.choices[name]

    def complete(self, section: Any) -> dict[str, Any]:
        """Check a section, or a bare name, and fill in the settings that it leaves out."""
        settings = dict(section) if isinstance(section, Mapping) else {"name": section}
        name = settings.pop("name", None)
        if not isinstance(name, str):
            raise UserError(f"needs a name. {suggest('', self.choices)}")
        return {"name": name, **_schema(self.find(name))(**settings).model_dump()}

    def bind(self, section: Mapping[str, Any] | ConfigDict) -> Callable[..., Any]:
        """The part that a section names, with its settings applied."""
        settings = dict(section.items())
        return functools.partial(self.find(settings.pop("name")), **settings)


@functools.cache
def _schema(part: Callable[..., Any]) -> type[Settings]:
    # Flax adds `name` and `parent` to a module's signature; they are not settings.
    fields: dict[str, Any] = {
        p.name: (
            Any if p.annotation is p.empty else p.annotation,
            ... if p.default is p.empty else p.default,
        )
        for p in inspect.signature(part, eval_str=True).parameters.values()
        if p.kind is p.KEYWORD_ONLY and p.name not in ("name", "parent")
    }
    return pydantic.create_model("Settings", __base__=Settings, **fields)
