"""Protobuf's wire format in plain Python, for files that are damaged or still being written."""

from collections.abc import Iterator

from otelprof._read.names import MAX_TEXT, clean_text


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
