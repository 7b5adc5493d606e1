"""The fields of `config.data` that decide what a dataset holds. `open_dataset` takes them too."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic

from jaxdet.parts import (
    Count,
    Files,
    Fraction,
    Names,
    Natural,
    OneOrMany,
    Pairs,
    PathText,
    Settings,
)

FormatName = Literal["", "voc", "coco", "yolo", "csv", "tfrecord", "tfds"]
_OWN_FILES = {"path", "files", "format", "image_root", "label_map"}


class ReadOptions(Settings):
    """How the files of one dataset are read."""

    path: PathText = ""  # Empty: the built-in generated set.
    files: Files = ()  # Without a path: splits, each with its TFRecords. A name may come again.
    format: FormatName = ""  # Empty: recognised from the files.
    image_root: PathText = ""  # Empty: images are found near the annotations.
    label_map: PathText = ""  # A label map, or YOLO's list of names. Empty: found near them too.
    rename: Pairs = ()
    skip_missing: bool = False
    pixel_origin: Literal[0, 1] = 0  # 1: corners are inclusive pixel numbers that count from 1.
    exif_rotation: bool = True  # For images whose annotated size does not tell.
    boxless_labels: bool = False  # True: a YOLO row at x = y = 0 names a class of the whole image.
    max_boxes: Count = 100_000  # In one image.
    max_classes: Count = 100_000
    max_megapixels: Annotated[int, pydantic.Field(gt=0, le=1073)] = 1000  # OpenCV stops at 2**30.
    max_file_mb: Natural = 0  # Of an annotation file. 0: what the machine's memory can hold.


def _as_joined(item: Any) -> dict[str, Any]:
    fields = dict(item) if isinstance(item, Mapping) else {"path": item}
    checked = ReadOptions(**fields).model_dump(exclude_unset=True)
    if not checked.get("path"):
        raise ValueError("needs a path")
    return checked


def _as_shares(shares: tuple[float, ...]) -> tuple[float, ...]:
    if shares and (len(shares) not in (2, 3) or abs(sum(shares) - 1) > 1e-6):
        raise ValueError("give shares for train, val and perhaps test that sum to 1: 0.8,0.1,0.1")
    return shares


def _as_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"'{pattern}' is not a regular expression: {error}") from None
    return pattern


class SourceOptions(ReadOptions):
    """What is then done with it."""

    # More datasets: paths, or dictionaries of a path and its own `ReadOptions`.
    join: Annotated[
        tuple[Annotated[Any, pydantic.BeforeValidator(_as_joined)], ...], OneOrMany
    ] = ()
    classes: Names = ()  # Those to keep, in this order. Empty: all.
    ignore_classes: Names = ()  # Their boxes become ignore regions for every class.
    class_agnostic: bool = False
    divide: Annotated[tuple[Fraction, ...], pydantic.AfterValidator(_as_shares), OneOrMany] = ()
    group_by: Annotated[str, pydantic.AfterValidator(_as_pattern)] = ""

    def datasets(self) -> list[ReadOptions]:
        """Its own, then the joined ones, which inherit all but what describes one set's files."""
        inherited = self.model_dump(include=set(ReadOptions.model_fields) - _OWN_FILES)
        return [self, *(ReadOptions(**inherited | item) for item in self.join)]
