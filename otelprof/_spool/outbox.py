"""Encoded requests that wait for the receiver, one file each. One thread fills it, one sends."""

import contextlib
import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from msgspec import Struct

from otelprof._core.request import ExportResult, Request
from otelprof._spool import folder
from otelprof._spool.documents import read_document, write_document

# What may wait in memory while the disk takes nothing.
_MAX_MEMORY_BYTES = 64 << 20
_NAME = re.compile(rf"{folder.OUTBOX_PREFIX}(\d{{12}})-(\d{{1,12}})-(\d{{1,12}})(-detail)?")


class Entry(Struct, eq=False):
    number: int
    # The number of the first request that was made with it. Parents stay within a batch.
    batch: int
    spans: int
    # It holds a window's operators.
    detail: bool
    size: int
    # Set only if the file could not be written.
    body: bytes | None = None

    @property
    def name(self) -> str:
        numbers = f"{self.number:012d}-{self.batch}-{self.spans}"
        return folder.OUTBOX_PREFIX + numbers + "-detail" * self.detail


class Ledger(Struct, kw_only=True):
    """What the receiver has answered. Part of the spool's format."""

    nonce: bytes
    sent: int = 0
    rejected: int = 0
    refusal: str | None = None
    # Requests below this number are settled.
    next_request: int = 0
    # Except these, which were refused and are kept for another try.
    kept: list[int] = []


class Outbox:
    def __init__(
        self,
        spool: Path,
        nonce: bytes,
        next_request: int | None,
        thin: Callable[[Iterable[Request]], Iterable[Request]],
        redact: Callable[[Request], Request],
    ) -> None:
        """Stored requests from `next_request` on are discarded. With `None`, all are kept.

        `thin` takes the operators out of a batch of requests, when there is no room for them.
        `redact` cleans the requests that are already there, which an older release may have made.
        """
        self._spool, self._without_operators, self._redact = spool, thin, redact
        ledger = read_document(spool / folder.LEDGER, Ledger)
        self.ledger = ledger if ledger and ledger.nonce == nonce else Ledger(nonce=nonce)
        self.lock = threading.RLock()
        self._entries = deque(self._stored(next_request))
        self._staged: list[Entry] = []
        self._in_flight: Entry | None = None
        self._closed = False
        # Whether a request that is refused as a whole stays on disk, and those that have.
        self.keeps_refused = False
        self._kept: list[Entry] = []
        # New requests are only counted by their maker, and then thrown away.
        self.discards = False
        if self.ledger is not ledger:
            self._save_ledger()  # While there is room for it.
        numbers = [entry.number + 1 for entry in self._entries]
        self.next_request = max([next_request or 0, self.ledger.next_request, *numbers])
        self._first_own = self.next_request

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def spans(self) -> int:
        with self.lock:
            return sum(entry.spans for entry in (*self._entries, *self._staged, *self._kept))

    @property
    def size(self) -> int:
        with self.lock:
            return sum(entry.size for entry in self._entries)

    @property
    def in_memory(self) -> int:
        """The bytes that the disk had no room for."""
        with self.lock:
            entries = (*self._entries, *self._staged)
            return sum(entry.size for entry in entries if entry.body is not None)

    @property
    def kept_spans(self) -> int:
        return sum(entry.spans for entry in self._kept)

    @property
    def has_staged(self) -> bool:
        return bool(self._staged)

    def stage(self, requests: Iterable[Request], detail: bool) -> None:
        """Store a batch. None of it is sent before `publish`, so a crash cannot repeat it."""
        batch, earlier = self.next_request, len(self._staged)
        try:
            for request in requests:
                if self.discards:
                    continue
                entry = Entry(self.next_request, batch, request.spans, detail, len(request.body))
                self.next_request += 1
                self._store(entry, request.body)
                self._staged.append(entry)
        except BaseException:
            while len(self._staged) > earlier:
                self._remove(self._staged.pop())
            raise

    def publish(self) -> None:
        with self.lock:
            self._entries += self._staged
            self._staged.clear()

    def take(self) -> Request | None:
        """The oldest request, which stays here until it is settled."""
        with self.lock:
            while self._entries and not self._closed:
                entry = self._entries[0]
                if request := self._load(entry):
                    self._in_flight = entry
                    return self._redact(request) if entry.number < self._first_own else request
                self._remove(self._entries.popleft())
        return None

    def settle(self, result: ExportResult) -> None:
        """Enters the answer to the taken request in the ledger, and only then removes it."""
        with self.lock:
            entry, self._in_flight = self._in_flight, None
            if entry is None or self._closed:
                return
            ledger = self.ledger
            if self.keeps_refused and result.rejected == entry.spans and entry.body is None:
                self._kept.append(self._entries.popleft())
                ledger.kept, ledger.refusal = sorted({*ledger.kept, entry.number}), result.problem
                return
            ledger.sent += result.sent
            ledger.rejected += result.rejected
            if result.rejected:
                ledger.refusal = result.problem
            if result.unsent is None:
                ledger.next_request = max(ledger.next_request, entry.number + 1)
                ledger.kept = [number for number in ledger.kept if number != entry.number]
                self._entries.popleft()
            elif result.unsent.spans < entry.spans:
                self._replace(entry, result.unsent)
            else:
                return
            self._save_ledger()
            if result.unsent is None:
                self._remove(entry)

    def shrink(self, max_bytes: float) -> bool:
        """Drops operators, and only then whole batches, oldest first. True if any went."""
        shrunk = False
        with self.lock:
            while self._too_large(max_bytes):
                waiting = [entry for entry in self._entries if entry is not self._in_flight]
                if not waiting:
                    break
                if not self.thin_oldest():
                    self._evict([entry for entry in waiting if entry.batch == waiting[0].batch])
                shrunk = True
        return shrunk

    def thin_oldest(self) -> bool:
        """Give up the operators of one batch. False if none has any."""
        with self.lock:
            waiting = [entry for entry in self._entries if entry is not self._in_flight]
            first = next((entry for entry in waiting if entry.detail), None)
            if first is not None:
                self._thin([entry for entry in waiting if entry.batch == first.batch])
            return first is not None

    def close(self) -> None:
        with self.lock:
            self._closed = True

    def store_again(self) -> None:
        """Move to the disk what there is room for now."""
        with self.lock:
            for entry in self._entries:
                if entry.body is not None:
                    self._store(entry, entry.body)

    def _save_ledger(self) -> None:
        with contextlib.suppress(OSError):
            write_document(self._spool / folder.LEDGER, self.ledger)

    def _too_large(self, max_bytes: float) -> bool:
        return self.size > max_bytes or self.in_memory > _MAX_MEMORY_BYTES

    def _thin(self, batch: list[Entry]) -> None:
        thinned = self._without_operators(self._load(entry) or Request(b"", 0) for entry in batch)
        # Children first, so that a crash half way leaves no span without its parent.
        for entry, request in reversed(list(zip(batch, thinned, strict=True))):
            if request.spans:
                self._replace(entry, request, detail=False)
            else:
                self._evict([entry])

    def _evict(self, entries: list[Entry]) -> None:
        for entry in reversed(entries):
            self._entries.remove(entry)
            self._remove(entry)

    def _replace(self, entry: Entry, request: Request, detail: bool = True) -> None:
        old_name = entry.name
        entry.spans, entry.size = request.spans, len(request.body)
        entry.detail &= detail
        self._store(entry, request.body)
        if entry.name != old_name:
            folder.remove_file(self._spool / old_name)
            if entry.body is not None:
                self._store(entry, request.body)  # The old file has made room.

    def _store(self, entry: Entry, body: bytes) -> None:
        try:
            folder.write_file(self._spool / entry.name, body)
            entry.body = None
        except OSError:
            entry.body = body

    def _load(self, entry: Entry) -> Request | None:
        try:
            body = entry.body or folder.read_file(self._spool / entry.name)
        except OSError:
            return None
        return Request(body, entry.spans) if body else None

    def _remove(self, entry: Entry) -> None:
        folder.remove_file(self._spool / entry.name)

    def _stored(self, next_request: int | None) -> list[Entry]:
        found = [
            Entry(int(match[1]), int(match[2]), int(match[3]), bool(match[4]), size)
            for name, size in folder.file_sizes(self._spool, folder.OUTBOX_PREFIX).items()
            if (match := _NAME.fullmatch(name))
        ]
        ledger = self.ledger
        kept: dict[int, Entry] = {}
        # Of two files with one number, the smaller was about to replace the other.
        for entry in sorted(found, key=lambda entry: (entry.number, entry.spans, entry.detail)):
            settled = entry.number < ledger.next_request and entry.number not in ledger.kept
            uncovered = next_request is not None and entry.number >= next_request
            if settled or uncovered or kept.setdefault(entry.number, entry) is not entry:
                self._remove(entry)
        return list(kept.values())


def stored_requests(spool: Path, next_request: int | None) -> Iterator[Request]:
    """Those before `next_request`, or all, for a reader that must leave the spool as it is."""
    for name in folder.file_sizes(spool, folder.OUTBOX_PREFIX):
        match = _NAME.fullmatch(name)
        if match and (next_request is None or int(match[1]) < next_request):
            # A shipper may have delivered it meanwhile.
            with contextlib.suppress(FileNotFoundError):
                yield Request(folder.read_file(spool / name), int(match[3]))
