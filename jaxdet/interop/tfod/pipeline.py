"""Reading the fields of a `pipeline.config`, and keeping account of what becomes of each."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxdet.errors import UserError, suggest
from jaxdet.interop.tfod.inert import REASONS
from jaxdet.interop.tfod.parsing import Entry, ParsedFile

_REFUSED = "it is not supported"


def _plain(field: Any, value: Any) -> Any:
    if field.enum_type:
        return field.enum_type.values_by_number[value].name
    return float(str(np.float32(value))) if field.type == field.TYPE_FLOAT else value


def _shown(field: Any, value: Any) -> str:
    if field.message_type:
        return ""
    values = [_plain(field, x) for x in (value if field.is_repeated else [value])]
    return ", ".join(str(x).lower() if isinstance(x, bool) else repr(x) for x in values)


class Pipeline(ParsedFile):
    """`root` gives its fields; `account` then tells which of them were read."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.read: set[str] = set()
        self.reasons: dict[str, str] = {}  # Why a field has no effect in this file.
        self.root = Fields(self, self.message, "")

    def account(self) -> list[Entry]:
        """Every field that is set. One that was neither read nor is harmless stops the run."""
        entries = [*self._entries(self.message, ""), *self.remarks]
        if refused := [entry for entry in entries if entry.reason is _REFUSED]:
            lines = (str(self.error(entry.field, "is not supported.")) for entry in refused[:8])
            raise UserError("\n".join([*lines, "Remove it, to go on without what it does."]))
        return entries

    def _entries(self, message: Any, prefix: str) -> Iterator[Entry]:
        for field, value in message.ListFields():
            path = prefix + field.name
            reason = self.reasons.get(path, "")
            if not reason and path not in self.read:
                is_usual = not (field.message_type or field.is_repeated)
                is_usual = is_usual and value == field.default_value
                # What the translation does not read, it does by the default.
                reason = REASONS.get(field.name, "" if is_usual else _REFUSED)
            if reason or not field.message_type:
                yield Entry(path, _shown(field, value), reason)
                continue
            for i, inner in enumerate(value if field.is_repeated else [value]):
                own = path + f"[{i}]" * field.is_repeated
                entries = list(self._entries(inner, f"{own}."))
                yield from entries
                if all(entry.reason for entry in entries) and field.containing_oneof:
                    yield Entry(own, "")


class Fields:
    """A message. Reading one of its fields, as an attribute, counts as applying it."""

    def __init__(self, pipeline: Pipeline, message: Any, prefix: str) -> None:
        self._pipeline, self._message, self._prefix = pipeline, message, prefix

    def __getattr__(self, name: str) -> Any:
        field, value = self._message.DESCRIPTOR.fields_by_name[name], getattr(self._message, name)
        self._pipeline.read.add(path := self._prefix + name)

        def one(item: Any, own: str) -> Any:
            if field.message_type:
                return Fields(self._pipeline, item, f"{own}.")
            if isinstance(item, float) and not math.isfinite(item):
                raise self._pipeline.error(own, "needs a finite number.")
            return _plain(field, item)

        if field.is_repeated:
            return tuple(one(item, f"{path}[{i}]") for i, item in enumerate(value))
        return one(value, path)

    def has(self, name: str) -> bool:
        return self._message.HasField(name)

    def names(self, pattern: str) -> list[str]:
        """Those of its fields that start so."""
        return [name for name in self._message.DESCRIPTOR.fields_by_name if re.match(pattern, name)]

    def choice(self, *supported: str, default: str | None = None) -> tuple[str, Any]:
        """The alternative that is set, and its value. With none set, `default` or else a stop."""
        name = self._message.WhichOneof("choice") or default
        if name is None:
            fault = f"needs one of: {', '.join(supported)}."
            raise self._pipeline.error(self._prefix.rstrip("."), fault)
        if name and name not in supported:
            raise self.error(name, f"is not supported. {suggest('', supported)}")
        return name, getattr(self, name) if name else None

    def ignore(self, reason: str, *names: str) -> None:
        self._pipeline.reasons |= {self._prefix + name: reason for name in names}

    def error(self, name: str, fault: str) -> UserError:
        return self._pipeline.error(self._prefix + name, fault)

    def refuse(self, name: str, allowed: str) -> UserError:
        """For a value that is not supported."""
        field = self._message.DESCRIPTOR.fields_by_name[name]
        value = _shown(field, getattr(self._message, name))
        return self.error(name, f"is {value}, which is not supported. {allowed}")
