"""Files of serialised `tf.train.Example`s, with random access and with their checksums verified.

A TFRecord is a run of: a length, its checksum, the data, and its checksum.
"""

import contextlib
import functools
import gzip
import struct
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import google_crc32c

from jaxdet.errors import UserError
from jaxdet.runtime import scratch_file

_HEAD, _FOOT = struct.Struct("<QI"), struct.Struct("<I")
_LARGEST = 2**31  # Protobuf's limit on a message.


class Shard(Protocol):
    path: Path
    gzipped: bool

    def scan(self) -> Iterator[tuple[int, bytes]]:
        """Each record, after the position that `read` takes."""

    def read(self, position: int, number: int) -> bytes: ...


def checksum(data: bytes) -> int:
    """CRC-32C, masked as in all of TensorFlow's files."""
    crc = google_crc32c.value(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def framed(data: bytes) -> bytes:
    head = _HEAD.pack(len(data), checksum(len(data).to_bytes(8, "little")))
    return head + data + _FOOT.pack(checksum(data))


def _damaged(path: Path, number: int, cause: str) -> UserError:
    return UserError(f"{path}, record {number}: {cause}.\nCopy the file again, or write it again.")


def _next_record(file: BinaryIO | gzip.GzipFile, path: Path, number: int) -> bytes | None:
    """None at the end of the file."""
    if not (head := file.read(_HEAD.size)):
        return None
    if len(head) < _HEAD.size:
        raise _damaged(path, number, "the file is truncated")
    length, stored = _HEAD.unpack(head)
    if stored != checksum(head[:8]) or length > _LARGEST:
        cause = "the checksum of its length is wrong" + ", or this is no TFRecord" * (number == 0)
        raise _damaged(path, number, cause)
    data, foot = file.read(length), file.read(_FOOT.size)
    if len(foot) < _FOOT.size:
        raise _damaged(path, number, "the file is truncated")
    if _FOOT.unpack(foot)[0] != checksum(data):
        raise _damaged(path, number, "its checksum is wrong")
    return data


class Spool:
    """One scratch file, into which gzipped shards are unpacked for random access."""

    def __init__(self) -> None:
        self.lock = threading.Lock()

    @functools.cached_property
    def file(self) -> BinaryIO:
        return scratch_file(self)


class TFRecordFile:
    def __init__(self, path: Path, spool: Spool) -> None:
        self.path, self._spool = path, spool
        with path.open("rb") as file:
            head = file.read(_HEAD.size)
        # A plain file's first length may happen to start as gzip does.
        is_plain = head[8:] == _FOOT.pack(checksum(head[:8]))
        self.gzipped = head.startswith(b"\x1f\x8b") and not is_plain

    def scan(self) -> Iterator[tuple[int, bytes]]:
        number = 0
        with gzip.GzipFile(self.path) if self.gzipped else self.path.open("rb") as file:
            try:
                while (data := _next_record(file, self.path, number)) is not None:
                    if self.gzipped:
                        position = self._spool.file.seek(0, 2)
                        self._spool.file.write(framed(data))
                    else:
                        position = file.tell() - _HEAD.size - len(data) - _FOOT.size
                    yield position, data
                    number += 1
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                cause = f"the gzip stream is truncated or damaged ({error})"
                raise _damaged(self.path, number, cause) from error

    def read(self, position: int, number: int) -> bytes:
        with self._plain_file() as file:
            file.seek(position)
            if (data := _next_record(file, self.path, number)) is None:
                raise _damaged(self.path, number, "the file is truncated")
        return data

    @contextlib.contextmanager
    def _plain_file(self) -> Iterator[BinaryIO]:
        if self.gzipped:
            with self._spool.lock:
                yield self._spool.file
        else:
            with self.path.open("rb") as file:
                yield file


class ArrayRecordFile:
    """The format checks its own chunks."""

    def __init__(self, path: Path) -> None:
        self.path, self.gzipped = path, False

    @contextlib.contextmanager
    def _reader(self, number: int) -> Iterator[Any]:
        from array_record.python.array_record_module import ArrayRecordReader

        try:
            reader = ArrayRecordReader(str(self.path), "readahead_buffer_size:0,max_parallelism:0")
            yield reader
            reader.close()
        except (RuntimeError, IndexError) as error:
            raise _damaged(self.path, number, f"it is truncated or damaged ({error})") from error

    def scan(self) -> Iterator[tuple[int, bytes]]:
        with self._reader(0) as reader:
            count = reader.num_records()
        for first in range(0, count, 64):
            with self._reader(first) as reader:
                chunk = reader.read(first, min(first + 64, count))
            yield from enumerate(chunk, first)

    def read(self, position: int, number: int) -> bytes:
        with self._reader(number) as reader:
            return reader.read([position])[0]
