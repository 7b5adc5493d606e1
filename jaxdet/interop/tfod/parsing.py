"""The text of a `pipeline.config`: its message, and where each of its fields stands."""

import collections
import difflib
import functools
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import text_format

from jaxdet.data.files import MAX_DEPTH
from jaxdet.errors import UserError, suggest
from jaxdet.interop.files import config_lines
from jaxdet.interop.tfod.schema import message_classes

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


class ParsedFile:
    """Protobuf's parser keeps no places and drops unknown fields, so a second walk finds both."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.remarks: list[Entry] = []  # On fields that are unknown, or that a later one replaces.
        self._places: dict[str, str] = {}
        self._counts = collections.Counter[str]()  # How often each field has been set.
        self._choices: dict[str, str] = {}  # Each block's latest alternative.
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
        self.message = message

    def error(self, field: str, fault: str) -> UserError:
        """At the field's line and column or, if it is not in the file, at its section's."""
        known = field
        while known and known not in self._places:
            known = known.rpartition(".")[0]
        return UserError(f"{self.path}{self._places.get(known, '')}: {field} {fault}")

    def _locate(self, tokens: Any, kind: Any, prefix: str, depth: int) -> None:
        """Walk a message that has parsed, to learn where its fields are, and which are unknown."""
        if depth > MAX_DEPTH:
            raise RecursionError
        while not (tokens.AtEnd() or tokens.TryConsume("}") or tokens.TryConsume(">")):
            place, name = _place(tokens.ParseError("")), tokens.token
            field = kind.fields_by_name.get(name) if kind else None
            self._places.setdefault(prefix + name, place)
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
                self._places[path] = _place(tokens.ParseError("")) if is_list else place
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
            if not tokens.TryConsume(","):
                tokens.TryConsume(";")

    def _note_replaced(self, prefix: str, field: Any, place: str) -> None:
        """As in TensorFlow, the last of two values counts, and so does the last alternative."""
        before = self._choices.get(prefix, field.name) if field.containing_oneof else field.name
        if before != field.name:
            why = f"a block holds one alternative, and {field.name} comes later in it"
            self.remarks.append(Entry(prefix + before, "", why))
        elif self._counts[prefix + before] and not (field.is_repeated or field.message_type):
            self.remarks.append(Entry(prefix + before, "", f"it is set again{place}"))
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
        self.remarks.append(Entry(prefix + name, "", f"it is unknown, and {why}"))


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
