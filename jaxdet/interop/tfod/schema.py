"""Protobuf message classes, built at run time from a short notation.

An entry is a name and its words; further lines are indented. A message's words are fields:
`name:type`, then `[]` if it repeats, `|` if it is one of the message's alternatives, `=default`,
and `@number` where that is not its place. An enum's words are `NAME@number`.
"""

import re
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_FIELD = re.compile(r"(\w+):(\w+)(\[\])?(\|)?(?:=([^@]+))?(?:@(\d+))?")
_Field = descriptor_pb2.FieldDescriptorProto
_CHOICE = descriptor_pb2.OneofDescriptorProto(name="choice")


def message_classes(notation: str) -> dict[str, Any]:
    entries = [entry.split() for entry in re.findall(r"(?m)^\w.*(?:\n .*)*", notation)]
    file = descriptor_pb2.FileDescriptorProto(name="schema.proto")
    enums = {name for name, *words in entries if words and ":" not in words[0]}
    for name, *words in entries:
        message = file.message_type.add(name=name)
        if name in enums:  # Each in a message of its own, since their values share a namespace.
            values = message.enum_type.add(name="Value").value
            for label, number in (word.split("@") for word in words):
                values.add(name=label, number=int(number))
            continue
        for place, word in enumerate(words, 1):
            found = _FIELD.fullmatch(word)
            assert found, word
            label, kind, repeats, is_choice, default, number = found.groups()
            field = message.field.add(name=label, number=int(number or place))
            field.label = _Field.LABEL_REPEATED if repeats else _Field.LABEL_OPTIONAL
            if kind.islower():
                field.type = getattr(_Field, f"TYPE_{kind.upper()}")
            elif kind in enums:
                field.type, field.type_name = _Field.TYPE_ENUM, f".{kind}.Value"
            else:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{kind}"
            if default:
                field.default_value = default
            if is_choice:
                field.oneof_index = 0
                message.oneof_decl.extend([] if message.oneof_decl else [_CHOICE])
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name))
        for name, *_ in entries
    }
