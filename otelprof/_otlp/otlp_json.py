"""OTLP's JSON encoding, which is protobuf's but for hex ids and integer enums."""

import base64
import contextlib
import functools
import json
import math
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from otelprof._core.errors import UsageError

_Message = TypeVar("_Message", bound=Message)
_IDS = ("traceId", "spanId", "parentSpanId")
_WIDE_INTEGERS = (FieldDescriptor.CPPTYPE_INT64, FieldDescriptor.CPPTYPE_UINT64)


def to_json(message: Message) -> bytes:
    return msgspec.json.encode(_plain(message))


def from_json(text: bytes | str, kind: type[_Message]) -> _Message:
    """Raises ValueError. Unknown fields are ignored, as the specification asks."""
    try:
        document = json.loads(text, object_hook=_ids_as_base64)
        if not isinstance(document, dict):
            raise ValueError("expected a JSON object")
        return json_format.ParseDict(document, kind(), ignore_unknown_fields=True)
    except (json_format.ParseError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _ids_as_base64(item: dict[str, Any]) -> dict[str, Any]:
    for key in _IDS:
        if isinstance(item.get(key), str):
            item[key] = _base64(bytes.fromhex(item[key]))
    return item


# protobuf's own `MessageToDict` is slower and larger: see benchmarks/receive_limits.py.
def _plain(message: Message) -> dict[str, Any]:
    item = {}
    for field, value in message.ListFields():
        name, convert = _conversion(field)
        item[name] = convert(value)
    return item


@functools.cache
def _conversion(field: Any) -> tuple[str, Callable[[Any], Any]]:
    convert: Callable[[Any], Any]
    if field.type == field.TYPE_MESSAGE:
        convert = _plain
    elif field.type == field.TYPE_BYTES:
        convert = bytes.hex if field.json_name in _IDS else _base64
    elif field.type == field.TYPE_DOUBLE:
        convert = _double
    elif field.cpp_type in _WIDE_INTEGERS:
        convert = str
    else:
        convert = _unchanged
    # protobuf 7 removed `label`, and protobuf 5 has only that.
    if field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED:
        return field.json_name, lambda values: list(map(convert, values))
    return field.json_name, convert


def _unchanged(value: Any) -> Any:
    return value


def _base64(value: bytes) -> str:
    return base64.b64encode(value).decode()


def _double(value: float) -> float | str:
    return value if math.isfinite(value) else json.dumps(value)


class JsonLinesFile:
    """One message a line. A file never ends in half a line. `-` is standard output."""

    def __init__(self, path: str | os.PathLike[str], append: bool = False) -> None:
        self.name = os.fspath(path)
        self._lock = threading.Lock()
        try:
            target = os.dup(sys.stdout.fileno()) if self.name == "-" else self.name
            self._file = open(target, "ab" if append else "wb", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise UsageError(f"cannot write {self.name}: {error.strerror}") from None
        if append and self.name != "-":
            self._end_torn_line()

    def write(self, message: Message) -> None:
        """Raises OSError."""
        line = memoryview(to_json(message) + b"\n")
        written = 0
        with self._lock:
            try:
                while written < len(line):
                    written += self._file.write(line[written:]) or 0
            except OSError:
                with contextlib.suppress(OSError):
                    self._file.truncate(self._file.seek(-written, os.SEEK_CUR))
                raise

    def close(self) -> None:
        with self._lock:
            self._file.close()

    def _end_torn_line(self) -> None:
        """A writer that was killed must not cost the next one its first line."""
        if os.path.isfile(self.name):
            with contextlib.suppress(OSError), open(self.name, "rb") as earlier:
                earlier.seek(-1, os.SEEK_END)
                if earlier.read() != b"\n":
                    self._file.write(b"\n")
