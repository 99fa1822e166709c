"""Protobuf classes from schemas written in code, so that no generated file pins a version."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from otelprof._read.limits import VALUES, Allowance
from otelprof._read.protos_wire import split_fields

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


def parse_sound(message_class: Any, data: bytes, allowance: Allowance) -> tuple[Any, int]:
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
        allowance.spend(VALUES, 2)
        try:
            message.MergeFrom(message_class.FromString(field))
        except DecodeError:
            whole = False
        lost += not whole
    return message, lost
