"""A large JSON file: mapped into memory, decoded an item at a time, and with its faults placed."""

import contextlib
import mmap
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import msgspec
import numpy as np

from jaxdet.data.dataset import Id
from jaxdet.data.files import MAX_DEPTH, opening, read_text
from jaxdet.data.options import ReadOptions
from jaxdet.errors import UserError

T = TypeVar("T")


def resembles(path: Path) -> bool:
    """Whether it looks like COCO's annotations. One that is cut short does, so it is reported."""
    if not opening(path).lstrip().startswith("{"):
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        is_utf16 = b"\0" in data[:4]

        def has(key: str) -> bool:
            quoted = f'"{key}"'
            # Without its last zero byte, the key is found in either byte order.
            return data.find(quoted.encode("utf-16-le")[:-1] if is_utf16 else quoted.encode()) >= 0

        is_whole = data[-256:].rstrip(b" \t\r\n\0").endswith(b"}")
        return has("images") and (has("annotations") or has("categories") or not is_whole)


def as_id(written: Id | float) -> Id:
    """Spreadsheets write 7 as 7.0."""
    if isinstance(written, float):
        return int(written) if written.is_integer() else str(written)
    return written


class JsonFile(NamedTuple):
    path: Path
    data: mmap.mmap | bytes  # UTF-8.

    @classmethod
    def open(cls, path: Path, options: ReadOptions) -> Self:
        """A plain file is mapped, not copied."""
        with path.open("rb") as file:
            if file.read(1) in (b"{", b" ", b"\n"):
                return cls(path, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return cls(path, read_text(path, options).encode())

    def release(self) -> None:
        """Let the pages that have been read leave this process's memory."""
        if isinstance(self.data, mmap.mmap):
            self.data.madvise(mmap.MADV_DONTNEED)

    @contextlib.contextmanager
    def explained(self, place: str = "") -> Iterator[None]:
        """The decoder's errors become messages. `place` follows the file's name in them."""
        path, data = self
        try:
            yield
        except msgspec.ValidationError as error:
            cause = str(error).replace("- at `$.", "in `").replace("- at `$", "in `")
            raise UserError(
                f"{path}{place}: {cause}.\nMend it there, as a COCO file has it."
            ) from error
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            if "utf-8" in str(error).lower():
                raise UserError(f"{path}{place} is not UTF-8. Save it as UTF-8.") from error
            if found := re.search(r" \(byte (\d+)\)", str(error)):
                before = np.frombuffer(data, np.uint8, min(int(found[1]), len(data)))
                place = f", line {1 + np.count_nonzero(before == 10)}"
            raise UserError(
                f"{path}{place} is not sound JSON: {error}.\nMend or restore it."
            ) from error
        except RecursionError as error:
            raise UserError(f"{path} nests its brackets more than {MAX_DEPTH} deep.") from error

    def members(self, unchecked: Sequence[str]) -> dict[str, Any]:
        """The top object, with the items of its lists left undecoded.

        The depth of the members in `unchecked` is not measured, which would decode them twice.
        """
        with self.explained():
            member = list[msgspec.Raw] | dict | str | float | bool | None
            top: Any = msgspec.json.decode(self.data, type=dict[str, member])
            _refuse_depth([value for key, value in top.items() if key not in unchecked])
        self.release()
        return top

    def decoded(
        self, key: str, items: Sequence[msgspec.Raw], kind: type[T], first: int = 0
    ) -> list[T]:
        """Items of the list `key`, which start at its index `first`."""
        decode, done = msgspec.json.Decoder(kind, strict=False).decode, list[T]()
        try:
            done.extend(map(decode, items))
        except (ValueError, RecursionError):
            with self.explained(f", {key}[{first + len(done)}]"):
                raise
        return done

    def spans(self, items: Sequence[msgspec.Raw]) -> np.ndarray:
        """`[n, 2]`: where consecutive objects of a list start and end in `data`."""
        # A `Raw` is a view of `data`, so its address tells its place.
        end = _address(items[0]) - _address(self.data)
        lengths, find = list(map(len, items)), self.data.find
        ends = np.array([end := find(b"{", end) + length for length in lengths])
        return np.column_stack([ends - lengths, ends])


def _address(buffer: Any) -> int:
    return np.frombuffer(buffer, np.uint8).ctypes.data


def _refuse_depth(values: list[Any]) -> None:
    for _ in range(MAX_DEPTH):
        values = [msgspec.json.decode(v) if isinstance(v, msgspec.Raw) else v for v in values]
        inner = (
            v.values() if isinstance(v, dict) else v for v in values if type(v) in (dict, list)
        )
        values = [item for items in inner for item in items]
    if values:
        raise RecursionError
