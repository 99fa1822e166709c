"""Protobuf classes from schemas written in code, so that no generated file pins a version."""

from collections.abc import Iterator, Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from otelprof._read.names import MAX_TEXT, clean_text

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {
    "bytes": _Field.TYPE_BYTES,
    "double": _Field.TYPE_DOUBLE,
    "int64": _Field.TYPE_INT64,
    "uint64": _Field.TYPE_UINT64,
}


def message_classes(schema: Mapping[str, str]) -> dict[str, Any]:
    """A class for each message, whose fields are written as `1 int64 id, 4 Line* lines`.

    A star means repeated, and a bar puts the field in the message's oneof, named `value`.
    Declare text as bytes: one string that is not UTF-8 would fail the whole parse.
    """
    file = descriptor_pb2.FileDescriptorProto(name="schema.proto", syntax="proto3")
    for name, fields in schema.items():
        message = file.message_type.add(name=name)
        for declaration in fields.split(","):
            number, written, field_name = declaration.split()
            field = message.field.add(name=field_name, number=int(number))
            field.label = _Field.LABEL_REPEATED if "*" in written else _Field.LABEL_OPTIONAL
            kind = written.rstrip("*|")
            field.type = _SCALARS.get(kind, _Field.TYPE_MESSAGE)
            if kind not in _SCALARS:
                field.type_name = f".{kind}"
            if "|" in written:
                if not message.oneof_decl:
                    message.oneof_decl.add(name="value")
                field.oneof_index = 0
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    find: Any = pool.FindMessageTypeByName
    return {name: message_factory.GetMessageClass(find(name)) for name in schema}


def parse_sound(message_class: Any, data: bytes) -> tuple[Any, int]:
    """A message of the fields that are sound, and how many were not.

    What is left of a last field that was cut short is kept if it is declared as bytes, so that the
    caller can look inside it in the same way.
    """
    try:
        return message_class.FromString(data), 0
    except DecodeError:
        pass
    message, lost = message_class(), 0
    for _, field, whole in split_fields(data):
        try:
            message.MergeFrom(message_class.FromString(field))
        except DecodeError:
            whole = False
        lost += not whole
    return message, lost


def split_fields(data: bytes) -> Iterator[tuple[int, bytes, bool]]:
    """Each field's tag, its encoding and whether it is whole. Ends at the first that is not."""
    position = 0
    while position < len(data):
        start = position
        try:
            tag, after_tag = _varint(data, position)
            wire_type = tag & 7
            if tag < 8 or wire_type not in (0, 1, 2, 5):
                raise ValueError("not a tag")
            if wire_type in (1, 5):
                position = after_tag + (8 if wire_type == 1 else 4)
            else:
                size, body = _varint(data, after_tag)
                position = body + (size if wire_type == 2 else 0)
        except (IndexError, ValueError):
            yield 0, b"", False
            return
        if position <= len(data):
            yield tag, data[start:position], True
        elif wire_type == 2:
            yield tag, data[start:after_tag] + _encoded(len(data) - body) + data[body:], False
        else:
            yield tag, b"", False


def text_of(data: bytes) -> str:
    return clean_text(data[: 4 * MAX_TEXT + 4].decode(errors="replace"))


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        byte = data[position + index]
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("varint too long")


def _encoded(value: int) -> bytes:
    out = bytearray()
    while value > 0x7F:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*out, value])
