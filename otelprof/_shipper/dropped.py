"""Sends the profiles that jobs drop in a watched folder, each once and only when it is whole."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from otelprof._destination import resolve_destination
from otelprof._errors import InputError
from otelprof._guard import log, warn
from otelprof._read.discover import find_profiles
from otelprof._read.wholeness import is_whole
from otelprof._settings import Settings
from otelprof._ship.courier import Courier, open_courier
from otelprof._ship.files import send_dropped_file
from otelprof._spool import folder, locks

_RECORD = ".otelprof-sent.json"
_LOCK = ".otelprof-watch.lock"
_SCAN_EVERY_S = 1.0
# A file must rest this long. One that looks cut short gets longer, and then what is sound goes.
_QUIET_S = 1.5
_ABANDONED_S = 120.0
_MAX_ATTEMPTS = 3
_DONE = -1

_Version = tuple[int, int]
# By relative path: size, modification time, and attempts or `_DONE`.
_Record = dict[str, tuple[int, int, int]]


class DroppedProfiles:
    """Of several watchers on a folder, the one that holds the lock does this."""

    def __init__(self, root: Path, settings: Settings) -> None:
        self._root, self._settings = root, settings
        self._record: _Record = {}
        self._seen: dict[Path, tuple[_Version, float]] = {}
        self._ignored: set[tuple[Path, _Version]] = set()
        self._draining, self._closing = threading.Event(), threading.Event()
        self.waiting = 0
        self.failure: str | None = None
        self._thread = threading.Thread(target=self._run, name="otelprof-files", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def drain(self) -> None:
        """Send what is whole by now, and end."""
        self._draining.set()

    def close(self) -> None:
        self._closing.set()

    def _run(self) -> None:
        while (lock := locks.acquire(self._root / _LOCK)) is None:
            if self._draining.wait(_SCAN_EVERY_S):
                return
        with contextlib.suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
            self._record = msgspec.json.decode(folder.read_file(self._root / _RECORD), type=_Record)
        courier = None
        while not self._closing.is_set():
            last_round = self._draining.is_set()
            ready, resting = self._scan()
            for path, version in ready:
                courier = courier or open_courier(resolve_destination(self._settings))
                if not self._closing.is_set():
                    self._send(path, version, courier)
            if last_round and not resting:
                break
            time.sleep(0.2) if last_round else self._draining.wait(_SCAN_EVERY_S)
        if courier is not None:
            courier.close()
        lock.release()

    def _scan(self) -> tuple[list[tuple[Path, _Version]], bool]:
        """The profiles to send now, and whether others have only just been written."""
        now, earlier, self._seen = time.monotonic(), self._seen, {}
        for path, version in self._files():
            known = earlier.get(path)
            self._seen[path] = known if known and known[0] == version else (version, now)
        self._ignored &= {(path, version) for path, (version, _) in self._seen.items()}
        if len(self._record) > 2 * len(self._seen) + 1000:
            present = set(map(self._key, self._seen))
            self._record = {key: entry for key, entry in self._record.items() if key in present}

        fresh = {path: seen for path, seen in self._seen.items() if self._is_new(path, seen[0])}
        resting = {path for path, (_, since) in fresh.items() if now - since < _QUIET_S}
        ready, unfinished = [], 0
        for parent in sorted({path.parent for path in fresh.keys() - resting}):
            # An XPlane is preferred to the JSON beside it, so it must be given time to appear.
            if any(path.parent == parent and ".xplane." in path.name for path in resting):
                continue
            found = find_profiles([parent], recursive=False)
            for path in (path for path in fresh if path.parent == parent and path not in resting):
                version, since = fresh[path]
                abandoned = now - since > _ABANDONED_S
                error = next((e for e in found.errors if e.startswith(f"{path}: ")), None)
                if path in found.files and (abandoned or is_whole(path)):
                    ready.append((path, version))
                elif path in found.files or (error and not abandoned):
                    unfinished += 1
                else:
                    self._ignored.add((path, version))
                    if error:
                        warn(error)
        self.waiting = len(ready) + unfinished
        return sorted(ready, key=lambda pair: (pair[1][1], pair[0])), bool(resting)

    def _files(self) -> Iterator[tuple[Path, _Version]]:
        """Plain files only: a link could point the sidecar at files that the job cannot read."""
        folders = [self._root]
        while folders:
            with contextlib.suppress(OSError), os.scandir(folders.pop()) as entries:
                for entry in entries:
                    if entry.name.startswith((".", folder.SPOOL_PREFIX)):
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(Path(entry.path))
                    elif entry.is_file(follow_symlinks=False) and not entry.name.endswith(".tmp"):
                        with contextlib.suppress(OSError):
                            found = entry.stat(follow_symlinks=False)
                            yield Path(entry.path), (found.st_size, found.st_mtime_ns)

    def _key(self, path: Path) -> str:
        return ascii(str(path.relative_to(self._root)))[1:-1]

    def _attempts(self, path: Path, version: _Version) -> int:
        entry = self._record.get(self._key(path))
        return entry[2] if entry and entry[:2] == version else 0

    def _is_new(self, path: Path, version: _Version) -> bool:
        return (path, version) not in self._ignored and self._attempts(path, version) != _DONE

    def _remember(self, path: Path, version: _Version, attempts: int) -> None:
        self._record[self._key(path)] = (*version, attempts)
        with contextlib.suppress(OSError):
            folder.write_file(self._root / _RECORD, msgspec.json.encode(self._record))

    def _send(self, path: Path, version: _Version, courier: Courier) -> None:
        attempts = self._attempts(path, version)

        def keep_trying(problem: str, delay_s: float) -> bool:
            if self.failure is None:
                warn(f"{path} waits: {problem}")
                # It was read without a crash, so a restart from here on is not its fault.
                self._remember(path, version, attempts)
            self.failure = problem
            return not self._closing.wait(delay_s)

        try:
            if attempts >= _MAX_ATTEMPTS:
                raise InputError(f"{path}: skipped, as the watcher ended {attempts} times on it")
            self._remember(path, version, attempts + 1)
            books = send_dropped_file(
                path, self._settings, courier, keep_trying, records=self._root
            )
            if books.spooled:
                return
            log.info("otelprof: %s: %d spans sent, %d folded", path, books.sent, books.folded)
        except InputError as error:
            warn(str(error))
        self.failure = None
        self.waiting -= 1
        self._remember(path, version, _DONE)
