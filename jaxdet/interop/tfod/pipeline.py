"""Parsing a `pipeline.config`, and keeping account of what becomes of each field in it."""

import collections
import difflib
import functools
import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import text_format

from jaxdet.data.files import MAX_DEPTH
from jaxdet.errors import UserError, suggest
from jaxdet.interop.files import config_lines
from jaxdet.interop.tfod.inert import REASONS
from jaxdet.interop.tfod.schema import message_classes

_REFUSED = "it is not supported"
_OFF = re.compile(r"""(?i)false|0(\.0*)?|""|''""")


class Entry(NamedTuple):
    """A field that the file sets."""

    field: str
    value: str
    reason: str = ""  # Why it has no effect. Empty: it is applied.


@functools.cache
def _classes() -> dict[str, Any]:
    return message_classes(Path(__file__).with_name("pipeline.schema").read_text(encoding="utf-8"))


def pipeline_class() -> Any:
    return _classes()["TrainEvalPipelineConfig"]


def _plain(field: Any, value: Any) -> Any:
    if field.enum_type:
        return field.enum_type.values_by_number[value].name
    return float(str(np.float32(value))) if field.type == field.TYPE_FLOAT else value


def _shown(field: Any, value: Any) -> str:
    if field.message_type:
        return ""
    values = [_plain(field, x) for x in (value if field.is_repeated else [value])]
    return ", ".join(str(x).lower() if isinstance(x, bool) else repr(x) for x in values)


class Pipeline:
    """The parsed file. `root` gives its fields; `account` then tells which of them were read."""

    def __init__(self, path: Path) -> None:
        self.path, self.read, self.reasons = path, set[str](), dict[str, str]()
        self.places, self._remarks = dict[str, str](), list[Entry]()
        self._counts, self._choices = collections.Counter[str](), dict[str, str]()
        lines, message = config_lines(path, "pipeline.config", max_mebibytes=1), pipeline_class()()
        try:
            text_format.MergeLines(lines, message, allow_unknown_field=True)
            if not message.HasField("model"):
                raise UserError(f"{path} has no section `model`, so it is no pipeline.config.")
            self._locate(text_format.Tokenizer(lines), message.DESCRIPTOR, "", 0)
        except text_format.ParseError as error:
            raise _syntax_error(path, lines, error) from error
        except RecursionError as error:
            raise UserError(f"{path} nests its braces more than {MAX_DEPTH} deep.") from error
        self.root = Fields(self, message, "")

    def error(self, field: str, fault: str) -> UserError:
        """At the field's line and column or, if it is not in the file, at its section's."""
        known = field
        while known and known not in self.places:
            known = known.rpartition(".")[0]
        return UserError(f"{self.path}{self.places.get(known, '')}: {field} {fault}")

    def _locate(self, tokens: Any, kind: Any, prefix: str, depth: int) -> None:
        """Walk a message that has parsed, to learn where its fields are, and which are unknown."""
        if depth > MAX_DEPTH:
            raise RecursionError
        while not (tokens.AtEnd() or tokens.TryConsume("}") or tokens.TryConsume(">")):
            place, name = _place(tokens.ParseError("")), tokens.token
            field = kind.fields_by_name.get(name) if kind else None
            self.places.setdefault(prefix + name, place)
            tokens.NextToken()
            tokens.TryConsume(":")
            if kind and not field:
                self._unknown(prefix, name, tokens.token, kind.fields_by_name)
            elif field:
                self._note_replaced(prefix, field, place)
            is_list = tokens.TryConsume("[")
            while not (tokens.AtEnd() or (is_list and tokens.TryConsume("]"))):
                path = prefix + name
                self._counts[path] += 1
                path += f"[{self._counts[path] - 1}]" if field and field.is_repeated else ""
                self.places[path] = _place(tokens.ParseError("")) if is_list else place
                if tokens.TryConsume("{") or tokens.TryConsume("<"):
                    inner = field and field.message_type
                    inner = None if inner and inner.name == "Any" else inner
                    self._locate(tokens, inner, f"{path}.", depth + 1)
                elif tokens.token.startswith(("'", '"')):
                    tokens.ConsumeByteString()
                else:
                    tokens.NextToken()
                if not is_list:
                    break
                tokens.TryConsume(",")
            _ = tokens.TryConsume(",") or tokens.TryConsume(";")

    def _note_replaced(self, prefix: str, field: Any, place: str) -> None:
        """As in TensorFlow, the last of two values counts, and so does the last alternative."""
        before = self._choices.get(prefix, field.name) if field.containing_oneof else field.name
        if before != field.name:
            why = f"a block holds one alternative, and {field.name} comes later in it"
            self._remarks.append(Entry(prefix + before, "", why))
        elif self._counts[prefix + before] and not (field.is_repeated or field.message_type):
            self._remarks.append(Entry(prefix + before, "", f"it is set again{place}"))
        if field.containing_oneof:
            self._choices[prefix] = field.name

    def _unknown(self, prefix: str, name: str, value: str, known: Collection[str]) -> None:
        """A field of a later version can be passed over only if it cannot touch the model."""
        if any(name in kind.DESCRIPTOR.fields_by_name for kind in _classes().values()):
            raise self.error(prefix + name, "belongs in another block. Check the braces around it.")
        is_slip = difflib.get_close_matches(name, known, cutoff=0.85)
        if is_slip or not (_OFF.fullmatch(value) or prefix == "eval_config."):
            hint = suggest(name, known) if is_slip or not prefix else "Remove it."
            raise self.error(prefix + name, f"is not a field that jaxdet knows. {hint}")
        why = "it is off" if _OFF.fullmatch(value) else "it cannot change the model"
        self._remarks.append(Entry(prefix + name, "", f"it is unknown, and {why}"))

    def account(self) -> list[Entry]:
        """Every field that is set. One that was neither read nor is harmless stops the run."""
        entries = [*self._entries(self.root._message, ""), *self._remarks]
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


def _place(error: text_format.ParseError) -> str:
    return f", line {error.GetLine()}, column {error.GetColumn()}" if error.GetLine() else ""


def _syntax_error(path: Path, lines: list[str], error: text_format.ParseError) -> UserError:
    line = lines[min(error.GetLine() or 1, len(lines)) - 1]
    hint = "Look for a missing brace or quote, or for text after the last section."
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        hint = "Use straight quotes."
    elif "\\" in line:
        hint = "Write paths with forward slashes."
    elif found := re.search(r'Enum type "(\w+)\.Value"', str(error)):
        hint = suggest("", _classes()[found[1]].Value.keys())
    cause = str(error).split(" : ", 1)[-1].removeprefix(f"'{line}': ")[:200]
    return UserError(f"{path}{_place(error)}: {cause}\n{hint}")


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
