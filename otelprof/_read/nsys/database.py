"""A SQLite file that is only ever read, whose tables and columns may be absent or damaged."""

import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from otelprof._core.errors import InputError
from otelprof._read.limits import EVENTS, Allowance
from otelprof._read.protos_wire import text_of
from otelprof._read.source import open_source

_ROWS_AT_ONCE = 1024


class Database:
    def __init__(
        self, connection: sqlite3.Connection, problems: list[str], allowance: Allowance
    ) -> None:
        self._allowance = allowance
        self._connection = connection
        self.problems = problems
        connection.text_factory = text_of
        # Without this, SQLite refuses a file that is shorter than its header says.
        connection.execute("PRAGMA writable_schema = ON")
        self.columns: dict[str, set[str]] = {}
        # Views and virtual tables have no root page. They would run the file's own code.
        query = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0"
        for (table,) in list(self._fetch(query)):
            if isinstance(table, str) and table.isidentifier():
                described = connection.execute(f'PRAGMA table_info("{table}")')
                self.columns[table] = {column[1] for column in described}

    def rows(self, table: str, columns: str) -> Iterator[tuple[Any, ...]]:
        """The named columns of every row that can be read. What is absent reads as None."""
        if table not in self.columns:
            return
        chosen = [
            f'"{name}"' if name in self.columns[table] else "NULL" for name in columns.split()
        ]
        select = f'SELECT rowid, {", ".join(chosen)} FROM "{table}"'
        last = 0
        try:
            for row in self._fetch(select):
                last = row[0]
                yield row[1:]
        except sqlite3.Error:
            self.problems.append(f"its table {table} is damaged or cut short, so rows are lost")
            # Come at the damage from the other end.
            try:
                query = f"{select} WHERE rowid > ? ORDER BY rowid DESC"
                yield from (row[1:] for row in self._fetch(query, last))
            except sqlite3.Error:
                pass

    def _fetch(self, query: str, *parameters: int) -> Iterator[Any]:
        """Damaged pages that point at each other can give more rows than the file has room for."""
        for count, row in enumerate(self._connection.execute(query, parameters), 1):
            if count % _ROWS_AT_ONCE == 0:
                self._allowance.spend(EVENTS, _ROWS_AT_ONCE)
            yield row


@contextmanager
def open_database(path: Path) -> Iterator[Database]:
    try:
        with ExitStack() as stack:
            problems, file = [], path
            with open_source(path) as source:
                if source.compressed:
                    copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="otelprof-"))
                    problems, file = source.copy_to(copy), Path(copy.name)
                    copy.flush()
            # Immutable: no lock is taken, and no journal or -shm file appears beside it.
            address = f"{file.absolute().as_uri()}?mode=ro&immutable=1"
            yield Database(
                stack.enter_context(closing(sqlite3.connect(address, uri=True))),
                problems,
                source.allowance,
            )
    except (sqlite3.Error, UnicodeDecodeError):
        raise InputError(f"{path}: the SQLite file is damaged or cut short") from None
