"""Which files of a watched folder have been sent, kept in that folder across restarts.

Each line of the record is a JSON object of entries, and a later entry replaces an earlier one. So
a change costs one short line, however many files there are.
"""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import msgspec

from otelprof._spool import folder

_NAME = ".otelprof-sent.json"
# How many outdated entries there may be, beyond as many as there are files.
_SLACK = 1000
DONE = -1

# A file's size and modification time.
Version = tuple[int, int]
# By relative path: the version, and the number of attempts or `DONE`.
_Entries = dict[str, tuple[int, int, int]]


class SentFiles:
    def __init__(self, root: Path) -> None:
        self._root, self._path = root, root / _NAME
        self._entries: _Entries = {}
        self._written = 0
        with suppress(OSError):
            for line in folder.read_file(self._path).splitlines():
                with suppress(msgspec.DecodeError, UnicodeDecodeError):
                    entries = msgspec.json.decode(line, type=_Entries)
                    self._entries |= entries
                    self._written += len(entries)
        # Entries that a full disk kept out of the record.
        self._unwritten: _Entries = {}

    def attempts(self, path: Path, version: Version) -> int:
        entry = self._entries.get(self._key(path))
        return entry[2] if entry and entry[:2] == version else 0

    def note(self, path: Path, version: Version, attempts: int) -> None:
        key = self._key(path)
        self._entries[key] = self._unwritten[key] = (*version, attempts)
        with suppress(OSError):
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            with open(folder.open_file(self._path, flags), "ab") as file:
                # A line starts with its break, so that one torn by a full disk spoils no other.
                file.write(b"\n" + msgspec.json.encode(self._unwritten))
            self._written += len(self._unwritten)
            self._unwritten.clear()

    def tidy(self, present: Collection[Path]) -> None:
        """Write the record afresh, once much of it is outdated."""
        if len(self._entries) > 2 * len(present) + _SLACK:
            keys = set(map(self._key, present))
            self._entries = {key: entry for key, entry in self._entries.items() if key in keys}
        if self._written > 2 * len(self._entries) + _SLACK:
            self._written = len(self._entries)
            with suppress(OSError):
                folder.write_file(self._path, msgspec.json.encode(self._entries))

    def _key(self, path: Path) -> str:
        return ascii(str(path.relative_to(self._root)))[1:-1]
