"""The text of a cfg: its sections, and their keys, each with its line."""

import logging
import re
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple, TypeVar

from jaxdet.errors import UserError
from jaxdet.interop.files import config_lines

log = logging.getLogger(__name__)

Number = TypeVar("Number", int, float)

_MAX_LAYERS = 1000  # As many as three digits can name.
_SHORT = dict(network="net", conv="convolutional", conn="connected", max="maxpool")
_SHORT |= dict(avg="avgpool", soft="softmax")
_NUMBER = re.compile(r"[+-]?(\d{1,18}(\.\d*)?|\.\d+)(e[+-]?\d{1,2})?", re.IGNORECASE | re.ASCII)


class Entry(NamedTuple):
    text: str
    line: int


class Section:
    """It knows which of its keys have been read, so that none is passed over in silence."""

    def __init__(self, path: Path, name: str, line: int) -> None:
        self.path, self.name, self.line = path, _SHORT.get(name, name), line
        self.entries: dict[str, Entry] = {}
        self.read: set[str] = set()

    def place(self, key: str = "") -> str:
        """That of a key or, if it is not there, of the section."""
        return f"{self.path}, line {self.entries[key].line if key in self.entries else self.line}"

    def fault(self, key: str, cause: str) -> UserError:
        return UserError(f"{self.place(key)}: {cause}")

    def unread(self, idle: Container[str]) -> list[str]:
        """In the file's order, less those that are known to change nothing."""
        return [key for key in self.entries if key not in self.read and key not in idle]

    def text(self, key: str, default: str = "") -> str:
        self.read.add(key)
        return self.entries[key].text if key in self.entries else default

    def numbers(self, key: str, kind: type[Number]) -> tuple[Number, ...]:
        """As in Darknet, a number is as much of an item's start as makes one."""
        values = []
        for item in filter(None, self.text(key).split(",")):
            if not (found := _NUMBER.match(item)) or item[found.end() :][:1].isdigit():
                raise self.fault(key, f"{key} has '{item[:40]}', where it needs a number.")
            # C's `atoi` stops at a point or an exponent.
            digits = found[0] if kind is float else re.split("[.eE]", found[0])[0]
            values.append(kind(digits if digits.strip("+-") else 0))
            if found[0] != item or values[-1] != float(item):
                log.warning("%s: '%s' counts as %s.", self.place(key), item[:40], values[-1])
        return tuple(values)

    def number(self, key: str, default: Number) -> Number:
        values = self.numbers(key, type(default))
        if key in self.entries and len(values) != 1:
            cause = f"{key} is '{self.text(key)[:40]}', where jaxdet takes one number."
            raise self.fault(key, cause + " Write a fraction with a point." * (len(values) == 2))
        return values[0] if values else default


def read_sections(path: Path) -> tuple[Section, list[Section]]:
    """`[net]`, and the layers."""
    sections: list[Section] = []
    for number, written in enumerate(config_lines(path, "Darknet cfg", max_mebibytes=4), 1):
        if not (line := "".join(re.split("[#;]", written)[0].split())):
            continue
        key, equals, value = line.partition("=")
        if line[0] == "[":
            sections.append(Section(path, line[1:].removesuffix("]"), number))
        elif not sections:
            raise UserError(f"{path}, line {number}: a cfg starts with [net], not '{line[:40]}'.")
        elif not equals:
            raise UserError(
                f"{path}, line {number}: '{line[:40]}' is neither a [section] nor key=value. "
                "Start a comment with #."
            )
        elif first := sections[-1].entries.get(key):
            log.warning(
                "%s, lines %d and %d: %s is given twice. The first counts, as in Darknet.",
                path, first.line, number, key,
            )  # fmt: skip
        else:
            sections[-1].entries[key] = Entry(value, number)
    if len(sections) < 2 or sections[0].name != "net":
        raise UserError(f"{path} is no Darknet cfg, which has [net] first, and then its layers.")
    if len(sections) - 1 > _MAX_LAYERS:
        raise sections[1 + _MAX_LAYERS].fault("", f"a cfg may have up to {_MAX_LAYERS} layers.")
    return sections[0], sections[1:]
