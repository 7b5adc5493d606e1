"""What was learnt from a dataset's files, kept so that opening it again is quick."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from jaxdet.data.files import stamp
from jaxdet.runtime import cache_dir

T = TypeVar("T")

_VERSION = 2  # Raise it with any change to what is stored, or to how that is worked out.
_WORTHWHILE = 2**20  # Bytes. A smaller file is parsed faster than a user could notice.


def _place(key: str) -> Path:
    return cache_dir() / "indexes" / hashlib.sha256(os.fsencode(f"{_VERSION}/{key}")).hexdigest()


def load(key: str, kind: Any) -> Any:
    """None if nothing sound is stored."""
    try:
        return msgspec.msgpack.decode(_place(key).read_bytes(), type=kind)
    except (OSError, ValueError):
        return None


def store(key: str, value: Any) -> None:
    """Whole or not at all. A cache that cannot be written costs only time."""
    place = _place(key)
    draft = place.with_name(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        place.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(msgspec.msgpack.encode(value))
            draft.replace(place)
        finally:
            draft.unlink(missing_ok=True)


def remembered(path: Path, kind: type[T], parse: Callable[[], T], parser: str = "") -> T:
    """`parse()`, or what it gave before if the file has not changed since."""
    if path.stat().st_size < _WORTHWHILE:
        return parse()
    key, now = f"{parser}/{path}", stamp(path)
    stored = load(key, tuple[str, kind])  # type: ignore[valid-type]
    if stored and stored[0] == now:
        return stored[1]
    store(key, (now, value := parse()))
    return value
