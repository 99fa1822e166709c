"""A slow parser for the almost-JSON that profilers write, used only where msgspec gives up.

It accepts unescaped quotes, backslashes and control characters, bytes that are not UTF-8, lone
surrogates, bare NaN and Infinity, and trailing commas. Numbers stay exactly as written.
"""

import json
import re
from typing import Any

from msgspec import Raw

from otelprof._read.names import without_surrogates

MAX_DEPTH = 200

_SPACE = re.compile(rb"\s*")
_NUMBER = re.compile(rb"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?")
_WORD = re.compile(rb"[-+.\w()#]+")
_WORDS = {b"true": True, b"false": False, b"null": None}
_WORDS |= {b"True": True, b"False": False, b"None": None}
_NOT_FINITE = {b"nan": "NaN", b"-nan": "NaN", b"inf": "Infinity", b"-inf": "-Infinity"}
_NOT_FINITE |= {b"infinity": "Infinity", b"-infinity": "-Infinity"}

_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"', re.DOTALL)
# A quote ends a string only if what follows it makes sense there.
_CLOSE = rb",?\s*\}\s*(?:[,\]}{]|\Z)|,?\s*\Z"
_ENDS_KEY = re.compile(rb'"(?=\s*(?::|\Z))')
_ENDS_ITEM = re.compile(rb'"(?=\s*(?:,\s*["\[\]{\dtfnNI-]|\]\s*(?:[,\]}]|\Z)|,?\s*\Z))')
_ENDS_VALUE = re.compile(rb'"(?=\s*(?:,\s*"[^"\n]{0,200}"\s*:|' + _CLOSE + rb"))")
_ENDS_FIELD = re.compile(
    rb'"(?=\s*(?:,\s*"(?:ph|cat|name|pid|tid|ts|dur|args|id|s)"\s*:|' + _CLOSE + rb"))"
)


class Malformed(Exception):
    """Not even almost JSON."""


class TooDeep(Malformed):
    """Nested past `MAX_DEPTH`."""


class Unfinished(Malformed):
    """The data ends inside an array or object."""


class Parser:
    def __init__(self, data: bytes, start: int, end: int) -> None:
        self.position = start
        # Whether any text had to be guessed at.
        self.repaired = False
        self._data = data
        self._end = end

    def event(self) -> Any:
        """A value whose own strings end only before an event's fields, as a name may hold JSON."""
        if self._peek() == b"{":
            return self.members({}, 1, _ENDS_FIELD)
        return self._value(0, _ENDS_ITEM)

    def members(
        self, found: dict[str, Any], depth: int = 1, loose_end: re.Pattern[bytes] = _ENDS_VALUE
    ) -> dict[str, Any]:
        """Fill `found` from the object at `position`. After an error it keeps what came before."""
        self._peek()
        self.position += 1
        while (mark := self._peek()) != b"}":
            if mark == b",":
                self.position += 1
                continue
            if mark != b'"':
                raise Malformed
            key = self._string(_ENDS_KEY, _ENDS_KEY)
            self._peek()
            self.position += 1
            if self._peek() == b'"':
                found[key] = self._string(_ENDS_VALUE, loose_end)
            else:
                found[key] = self._value(depth, _ENDS_VALUE)
        self.position += 1
        return found

    def _peek(self) -> bytes:
        if space := _SPACE.match(self._data, self.position, self._end):
            self.position = space.end()
        if self.position >= self._end:
            raise Unfinished
        return self._data[self.position : self.position + 1]

    def _value(self, depth: int, string_end: re.Pattern[bytes]) -> Any:
        if depth >= MAX_DEPTH:
            raise TooDeep
        mark = self._peek()
        if mark == b"{":
            return self.members({}, depth + 1)
        if mark == b"[":
            return self._items(depth + 1)
        if mark == b'"':
            return self._string(string_end, string_end)
        if mark in b",}":  # Kineto writes nothing for a value that it lacks.
            self.repaired = True
            return None
        match = _WORD.match(self._data, self.position, self._end)
        if not match:
            raise Malformed
        self.position = match.end()
        word = match[0]
        if _NUMBER.fullmatch(word):
            return Raw(word)
        if word in _WORDS:
            return _WORDS[word]
        self.repaired = True
        return _NOT_FINITE.get(word.lower(), word.decode())

    def _items(self, depth: int) -> list[Any]:
        items = []
        self.position += 1
        while (mark := self._peek()) != b"]":
            if mark == b"}":
                raise Malformed
            if mark == b",":
                self.position += 1
            else:
                items.append(self._value(depth, _ENDS_ITEM))
        self.position += 1
        return items

    def _string(self, strict_end: re.Pattern[bytes], loose_end: re.Pattern[bytes]) -> str:
        data, start = self._data, self.position
        match = _STRING.match(data, start, self._end)
        close = match and strict_end.match(data, match.end() - 1, self._end)
        if close:
            try:
                text: str = json.loads(close.string[start : close.end()].decode(errors="replace"))
            except ValueError:
                pass
            else:
                self.position = close.end()
                text = without_surrogates(text)
                self.repaired |= "\ufffd" in text
                return text
        close = close or loose_end.search(data, start + 1, self._end)
        if not close:
            raise Malformed
        # Whoever wrote this escaped nothing, so its backslashes are part of the text.
        self.position = close.end()
        self.repaired = True
        return data[start + 1 : close.start()].decode(errors="replace")
