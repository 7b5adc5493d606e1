"""LevelDB's table, in which TensorFlow keeps a checkpoint's keys and values."""

from collections.abc import Iterator
from pathlib import Path

from jaxdet.data.formats.record_files import checksum

_MAGIC, _FOOTER = bytes.fromhex("57fb808b247547db"), 48


class DamagedError(Exception):
    """Its text is the cause, which the reader puts after the file's name."""


def is_table(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size < _FOOTER:
        return False
    with path.open("rb") as file:
        file.seek(-len(_MAGIC), 2)
        return file.read() == _MAGIC


def varints(data: bytes, at: int, count: int) -> tuple[int, ...]:
    """So many numbers, and then the position after them."""
    numbers = []
    for _ in range(count):
        length = next((n for n, byte in enumerate(data[at : at + 10], 1) if byte < 128), 0)
        if not length:
            raise DamagedError("a number in its table is cut short")
        numbers.append(sum((byte & 127) << 7 * i for i, byte in enumerate(data[at : at + length])))
        at += length
    return *numbers, at


def block_rows(table: bytes, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """Its keys and values. A key leaves out the start that it shares with the one before."""
    block, stored = table[offset : offset + size + 1], table[offset + size + 1 : offset + size + 5]
    if len(stored) < 4 or checksum(block) != int.from_bytes(stored, "little"):
        raise DamagedError("a checksum in its table is wrong")
    if block[-1]:
        raise DamagedError("its table is compressed, as only TensorFlow 1.0 and earlier wrote it")
    end, at, key = size - 4 - 4 * int.from_bytes(block[-5:-1], "little"), 0, b""
    while at < end:
        shared, own, length, at = varints(block, at, 3)
        key, at = key[:shared] + block[at : at + own], at + own + length
        yield key, block[at - length : at]


def read_rows(table: bytes) -> dict[bytes, bytes]:
    if len(table) < _FOOTER or not table.endswith(_MAGIC):
        raise DamagedError("it is cut short, or is no checkpoint")
    *_, offset, size, _ = varints(table, len(table) - _FOOTER, 4)
    handles = dict.fromkeys(
        varints(value, 0, 2)[:2] for _, value in block_rows(table, offset, size)
    )
    return dict(row for handle in handles for row in block_rows(table, *handle))
