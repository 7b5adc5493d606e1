"""TensorFlow's checkpoint files, with their checksums verified.

A checkpoint is a bundle: `PREFIX.index` is a LevelDB table that says where each tensor lies in the
`PREFIX.data-*` shards. Before 2017 it was one such table, which held the values itself.
"""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from jaxdet.data.formats.record_files import checksum
from jaxdet.errors import UserError
from jaxdet.interop.tfod.leveldb import DamagedError, is_table, read_rows, varints
from jaxdet.interop.tfod.schema import message_classes

_NOTATION = """
Header num_shards:int32 endianness:int32
Entry dtype:int32 shape:Shape shard_id:int32 offset:int64 size:int64 crc32c:fixed32 slices:bytes[]
Shape dim:Dimension[]@2
Dimension size:int64
Graph nodes:Node[]
Node attributes:Attribute[]@2 slots:Slot[]@3
Attribute name:bytes full_name:bytes key:bytes
Slot original:int32 name:bytes node:int32
Slices meta:Listing data:Slice
Listing tensors:Listed[]
Listed name:bytes shape:Shape dtype:int32 slices:bytes[]
Slice name:bytes tensor:Tensor@3
Tensor floats:float[]@5
"""
_DTYPES = {1: "<f4", 2: "<f8", 19: "<f2"}  # By TensorFlow's numbers. Others are no weights.
_GRAPH = b"_CHECKPOINTABLE_OBJECT_GRAPH"
AVERAGE = "/ExponentialMovingAverage"


@functools.cache
def _classes() -> dict[str, Any]:
    return message_classes(_NOTATION)


def locate(path: Path) -> Path | None:
    """The table of the checkpoint at a prefix, at one of its files, or the latest in a folder."""
    if path.is_dir():
        for folder in (path, path / "checkpoint", path / "variables"):
            if found := list(folder.glob("*.index")):
                return max(found, key=lambda p: [*map(int, re.findall(r"\d+", p.name))])
        return None
    prefix = re.sub(r"\.(index|meta|data-\d{5}-of-\d{5})$", "", str(path))
    if (index := Path(f"{prefix}.index")).is_file():
        return index
    return path if is_table(path) else None


def _text(name: bytes) -> str:
    return name.decode(errors="replace")


def _shaped(values: np.ndarray, shape: Any, name: str) -> np.ndarray:
    sides = [side.size for side in shape.dim]
    if len(sides) > 8 or min(sides, default=1) < 1 or math.prod(sides) != values.size:
        raise DamagedError(f"{name} does not fill its shape")
    return values.astype(np.float32).reshape(sides)


class Checkpoint(Mapping[str, np.ndarray]):
    """Its floating-point variables, each read when asked for.

    They go by their names in TF1, and by their Keras names in TF2. A variable's moving average has
    `AVERAGE` after its name.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._readers = path, dict[str, Callable[[], np.ndarray]]()
        with self._checked():
            rows = read_rows(path.read_bytes())
            if b"" not in rows:
                raise DamagedError("it has no header")
            self.is_keras = _GRAPH in rows
            (self._open_bundle if path.suffix == ".index" else self._open_table)(rows)

    def __getitem__(self, name: str) -> np.ndarray:
        with self._checked():
            return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)

    @contextlib.contextmanager
    def _checked(self) -> Iterator[None]:
        try:
            yield
        except (DamagedError, DecodeError) as error:
            cause = "an entry does not parse" if isinstance(error, DecodeError) else error
            raise UserError(f"Cannot read {self.path}: {cause}.\nCopy its files again.") from error

    def _open_bundle(self, rows: dict[bytes, bytes]) -> None:
        header = _classes()["Header"].FromString(rows.pop(b""))
        if header.endianness:
            raise DamagedError("it is big-endian")
        self._shards = header.num_shards
        entries = {key: _classes()["Entry"].FromString(value) for key, value in rows.items()}
        names = self._keras_names(entries[_GRAPH]) if self.is_keras else {k: k for k in entries}
        for key, name in names.items():
            if key in entries and entries[key].dtype in _DTYPES:
                reader = functools.partial(self._tensor, entries[key], _text(name))
                self._readers.setdefault(_text(name), reader)

    def _bytes(self, entry: Any, name: str) -> bytes:
        shard = self.path.with_suffix(f".data-{entry.shard_id:05}-of-{self._shards:05}")
        if entry.slices:
            raise DamagedError(f"{name} is partitioned, which is not supported")
        if not shard.is_file():
            raise DamagedError(f"{shard.name} is missing")
        if not 0 <= entry.offset <= entry.offset + entry.size <= shard.stat().st_size:
            raise DamagedError(f"{shard.name} is cut short")
        with shard.open("rb") as file:
            file.seek(entry.offset)
            return file.read(entry.size)

    def _tensor(self, entry: Any, name: str) -> np.ndarray:
        data, dtype = self._bytes(entry, name), np.dtype(_DTYPES[entry.dtype])
        if checksum(data) != entry.crc32c or len(data) % dtype.itemsize:
            raise DamagedError(f"the checksum of {name} is wrong")
        return _shaped(np.frombuffer(data, dtype), entry.shape, name)

    def _keras_names(self, entry: Any) -> dict[bytes, bytes]:
        """By key. The graph of objects is one string: its length, a checksum of that, its bytes."""
        data = self._bytes(entry, "its graph")
        length, at = varints(data, 0, 1)
        if checksum((length % 2**32).to_bytes(4, "little") + data[at:]) != entry.crc32c:
            raise DamagedError("the checksum of its graph is wrong")
        nodes = _classes()["Graph"].FromString(data[at + 4 :]).nodes
        values = {i: x for i, node in enumerate(nodes) for x in node.attributes[:1]}
        names = {i: x.full_name for i, x in values.items() if b".OPTIMIZER_SLOT" not in x.key}
        for slot in (slot for node in nodes for slot in node.slots):
            if slot.name == b"average" and slot.original in names and slot.node in values:
                names[slot.node] = names[slot.original] + AVERAGE.encode()
        return {values[i].key: name for i, name in names.items()}

    def _open_table(self, rows: dict[bytes, bytes]) -> None:
        parse = _classes()["Slices"].FromString
        listing = {x.name: x for x in parse(rows.pop(b"")).meta.tensors if x.dtype == 1}

        def tensor(floats: Any, name: bytes) -> np.ndarray:
            return _shaped(np.array(floats, np.float32), listing[name].shape, _text(name))

        for data in (parse(value).data for value in rows.values()):
            if data.name in listing:
                reader = functools.partial(tensor, data.tensor.floats, data.name)
                self._readers[_text(data.name)] = reader
