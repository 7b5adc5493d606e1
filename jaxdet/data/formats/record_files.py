"""Files of serialised `tf.train.Example`s, with random access and with their checksums verified.

A TFRecord is a run of: a length, its checksum, the data, and its checksum.
"""

import contextlib
import functools
import gzip
import struct
import threading
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

import google_crc32c
from google.protobuf.message import DecodeError

from jaxdet.data.files import stamp
from jaxdet.errors import UserError
from jaxdet.runtime import scratch_file

_HEAD, _FOOT = struct.Struct("<QI"), struct.Struct("<I")
_LARGEST = 2**31  # Protobuf's limit on a message.


class Shard(Protocol):
    path: Path

    def scan(self) -> Iterator[tuple[int, bytes]]:
        """Each record, after the position that `read` takes."""

    def read(self, position: int, number: int) -> bytes: ...


def _checksum(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def framed(data: bytes) -> bytes:
    return (
        _HEAD.pack(len(data), _checksum(len(data).to_bytes(8, "little")))
        + data
        + _FOOT.pack(_checksum(data))
    )


def _damaged(path: Path, number: int, cause: str) -> UserError:
    return UserError(f"{path}, record {number}: {cause}.\nCopy the file again, or write it again.")


def _next_record(file: BinaryIO | gzip.GzipFile, path: Path, number: int) -> bytes | None:
    """None at the end of the file."""
    if not (head := file.read(_HEAD.size)):
        return None
    if len(head) < _HEAD.size:
        raise _damaged(path, number, "the file is truncated")
    length, checksum = _HEAD.unpack(head)
    if checksum != _checksum(head[:8]) or length > _LARGEST:
        cause = "the checksum of its length is wrong" + ", or this is no TFRecord" * (number == 0)
        raise _damaged(path, number, cause)
    data, foot = file.read(length), file.read(_FOOT.size)
    if len(foot) < _FOOT.size:
        raise _damaged(path, number, "the file is truncated")
    if _FOOT.unpack(foot)[0] != _checksum(data):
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
        is_plain = head[8:] == _FOOT.pack(_checksum(head[:8]))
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
        with contextlib.ExitStack() as stack:
            if self.gzipped:
                stack.enter_context(self._spool.lock)
            file = self._spool.file if self.gzipped else stack.enter_context(self.path.open("rb"))
            file.seek(position)
            if (data := _next_record(file, self.path, number)) is None:
                raise _damaged(self.path, number, "the file is truncated")
        return data


class ArrayRecordFile:
    """The format checks its own chunks."""

    def __init__(self, path: Path) -> None:
        self.path = path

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


def example_class() -> Any:
    """`tf.train.Example`, from the copy in TFDS, which takes a second to import."""
    from tensorflow_datasets.proto.tf_example_generated_pb2 import Example

    return Example


class Features:
    """The lists of one example. One that is absent is empty."""

    def __init__(self, data: bytes, path: Path, number: int) -> None:
        self.place = f"{path}, record {number}"
        try:
            self._features = example_class().FromString(data).features.feature
        except DecodeError as error:
            raise UserError(f"{self.place} is not a tf.train.Example.") from error

    def __contains__(self, key: str) -> bool:
        return key in self._features

    def kind(self, key: str) -> str | None:
        return self._features[key].WhichOneof("kind") if key in self._features else None

    def values(self, key: str) -> Any:
        kind = self.kind(key)
        return getattr(self._features[key], kind).value if kind else ()

    def numbers(self, key: str) -> list[Any]:
        if self.kind(key) == "bytes_list" and self.values(key):
            raise UserError(f"{self.place}: {key} holds text. Write numbers there.")
        return list(self.values(key))

    def texts(self, key: str) -> list[str]:
        try:
            return [
                v.decode().strip() if isinstance(v, bytes) else str(v) for v in self.values(key)
            ]
        except UnicodeDecodeError as error:
            raise UserError(f"{self.place}: {key} is not UTF-8. Write it as UTF-8.") from error

    def column(self, key: str, values: Iterable[Any], count: int, default: Any) -> list[Any]:
        """A value per object."""
        if len(found := list(values)) not in (0, count):
            raise UserError(f"{self.place}: {key} has {len(found)} values for {count} boxes.")
        return found or [default] * count

    def image(self, key: str) -> bytes:
        if self.kind(key) != "bytes_list" or not self.values(key):
            raise UserError(f"{self.place} has no {key}. Write the image file's bytes there.")
        if (data := self.values(key)[0]).startswith((b"/9j/", b"iVBOR", b"data:image", b"b'")):
            raise UserError(
                f"{self.place}: {key} is base64 or other text, not an image.\n"
                "Write the image file's own bytes there."
            )
        return data


class StoredImage(NamedTuple):
    """A blob inside a record."""

    shard: Shard
    position: int
    number: int
    key: str

    def __str__(self) -> str:
        return f"{self.shard.path}, record {self.number}"

    def features(self) -> Features:
        return Features(self.shard.read(self.position, self.number), self.shard.path, self.number)

    def read(self) -> bytes:
        return self.features().image(self.key)

    def stamp(self) -> str:
        return f"{stamp(self.shard.path)}:{self.number}"
