"""Writing a run's files so that a crash or a full disk leaves them readable."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxdet.errors import UserError


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    """The system's error for a full disk names no file."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror}.\nOnce that is mended, run the same line again."
        ) from error


def sync(*paths: Path) -> None:
    """Wait until files, or the entries of folders, are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def replace_file(path: Path, text: str) -> None:
    """Write all of the text or, if the process or the machine dies, none of it."""
    draft = path.with_name(f".{path.name}.tmp")
    with _writing(path):
        draft.unlink(missing_ok=True)
        draft.write_text(text, encoding="utf-8")
        sync(draft)
        draft.replace(path)


def append(path: Path, content: bytes) -> None:
    with _writing(path), path.open("ab") as file:
        file.write(content)


def write_lines(path: Path, objects: Iterable[Any]) -> None:
    replace_file(path, "".join(json.dumps(one) + "\n" for one in objects))


def read_lines(path: Path) -> list[dict[str, Any]]:
    """A JSON object a line. A last line that a crash cut short is passed over."""
    lines, objects = path.read_bytes().splitlines(keepends=True) if path.exists() else [], []
    for number, line in enumerate(lines, 1):
        if one := _parsed(line):
            objects.append(one)
        elif line.strip() and line.endswith((b"\n", b"\r")):
            raise UserError(f"{path}, line {number} is damaged. Mend it, or delete that line.")
    return objects


def _parsed(line: bytes) -> dict[str, Any] | None:
    """None, unless it is an object with a step."""
    try:
        one = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return one if isinstance(one, dict) and isinstance(one.get("step"), int | float) else None
