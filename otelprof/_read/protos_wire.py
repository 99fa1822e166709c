"""Protobuf's wire format in plain Python, for damaged files and for the job's own process."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from otelprof._read.names import MAX_TEXT, clean_text

Fields = dict[int, list[int | bytes]]

_SIGN = 1 << 63
# A byte string may be packed integers, several of which take as long as a field.
_BYTES_PER_VALUE = 16


def split_fields(data: bytes) -> Iterator[tuple[int, bytes, bool]]:
    """Each field's tag, its encoding and whether it is whole. Ends at the first that is not."""
    position = 0
    while position < len(data):
        start = position
        try:
            tag, after_tag = read_varint(data, position)
            wire_type = tag & 7
            if tag < 8 or wire_type not in (0, 1, 2, 5):
                raise ValueError("not a tag")
            if wire_type in (1, 5):
                position = after_tag + (8 if wire_type == 1 else 4)
            else:
                size, body = read_varint(data, after_tag)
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


def decode(data: bytes, spend: Callable[[int], None]) -> tuple[Fields, bool]:
    """A message's varints and byte strings by field number, and whether it was sound.

    `spend` hears how many values there are, as they are met.
    """
    fields: Fields = {}
    for tag, field, whole in split_fields(data):
        spend(1 + len(field) // _BYTES_PER_VALUE)
        if not whole:
            return fields, False
        if tag & 7 in (0, 2):
            number, body = read_varint(field, read_varint(field, 0)[1])
            fields.setdefault(tag >> 3, []).append(field[body:] if tag & 7 else number)
    return fields, True


def integers(fields: Fields, number: int) -> list[int]:
    """A repeated int64 field, packed or not, as far as it is sound."""
    found = []
    for value in fields.get(number, ()):
        if isinstance(value, int):
            found.append(value)
            continue
        position = 0
        with suppress(IndexError, ValueError):
            while position < len(value):
                item, position = read_varint(value, position)
                found.append(item)
    return [(item + _SIGN) % (2 * _SIGN) - _SIGN for item in found]


def integer(fields: Fields, number: int) -> int:
    return (integers(fields, number) or [0])[-1]


def blobs(fields: Fields, number: int) -> list[bytes]:
    return [value for value in fields.get(number, ()) if isinstance(value, bytes)]


def text_of(data: bytes) -> str:
    return clean_text(data[: 4 * MAX_TEXT + 4].decode(errors="replace"))


def read_varint(data: bytes, position: int) -> tuple[int, int]:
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
