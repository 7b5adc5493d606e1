"""The TF Object Detection API's label map: class ids and names, in protobuf's text format."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from jaxdet.data.dataset import Oddities
from jaxdet.data.files import MAX_DEPTH, read_text
from jaxdet.data.options import ReadOptions
from jaxdet.data.source import distinct
from jaxdet.errors import UserError

_SCHEMA = """
name: "label_map.proto"
message_type {
  name: "Item"
  field { name: "name" number: 1 type: TYPE_STRING label: LABEL_OPTIONAL }
  field { name: "id" number: 2 type: TYPE_INT32 label: LABEL_OPTIONAL }
  field { name: "display_name" number: 3 type: TYPE_STRING label: LABEL_OPTIONAL }
}
message_type {
  name: "LabelMap"
  field { name: "item" number: 1 type: TYPE_MESSAGE type_name: "Item" label: LABEL_REPEATED }
}
"""
_BACKGROUND = ("background", "__background__", "_background_", "none_of_the_above")


class LabelMap(NamedTuple):
    path: Path
    names: dict[int, str]  # By id, in order. The `display_name`, where there is one.
    ids: dict[str, set[int]]  # By `name` and by `display_name`: a record may hold either.


@functools.cache
def _message() -> Any:
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("LabelMap"))


def read_label_map(path: Path, options: ReadOptions, oddities: Oddities) -> LabelMap:
    text = read_text(path, options)
    try:  # Unknown fields are such as `keypoints`.
        items = text_format.Parse(text, _message()(), allow_unknown_field=True).item
    except text_format.ParseError as error:
        place = f", line {error.GetLine()}, column {error.GetColumn()}" if error.GetLine() else ""
        cause = str(error).split(" : ", 1)[-1][:200]
        raise UserError(
            f"{path}{place}: {cause}\nA label map is a list of `item {{ id: 1 name: 'cat' }}`, "
            "with straight quotes."
        ) from error
    except RecursionError as error:
        raise UserError(f"{path} nests its braces more than {MAX_DEPTH} deep.") from error

    names: dict[int, str] = {}
    ids: dict[str, set[int]] = {}
    for number, item in enumerate(items, 1):
        name = (item.display_name or item.name).strip()
        if not name or not item.HasField("id"):
            raise UserError(f"{path}, item {number}: it needs both an `id` and a `name`.")
        if item.id == 0 and name.casefold() in _BACKGROUND:
            continue
        if item.id < 1:
            raise UserError(
                f"{path}, item {number}: '{name}' has the id {item.id}.\n"
                "Id 0 is the background's. Number the classes from 1, here and in the records."
            )
        if names.setdefault(item.id, name) != name:
            raise UserError(f"{path}: '{names[item.id]}' and '{name}' both have the id {item.id}.")
        for spelling in (item.name.strip(), name):
            ids.setdefault(spelling, set()).add(item.id)
    if not names:
        raise UserError(f"{path} lists no class. Give `item {{ id: 1 name: 'cat' }}` for each.")
    order = sorted(names)
    return LabelMap(
        path, dict(zip(order, distinct((names[id] for id in order), oddities), strict=True)), ids
    )
