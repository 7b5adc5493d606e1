"""A `tf.train.Example`, read without TensorFlow."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from jaxdet.data.files import stamp
from jaxdet.data.formats.record_files import Shard
from jaxdet.errors import UserError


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

    def text(self, key: str) -> str:
        return next(iter(self.texts(key)), "")

    def per_object(self, key: str, count: int, default: float = 0) -> list[Any]:
        return self.column(key, self.numbers(key), count, default)

    def column(self, key: str, values: Iterable[Any], count: int, default: Any) -> list[Any]:
        """`values`, which must be one for each object. If there are none, all have the default."""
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
