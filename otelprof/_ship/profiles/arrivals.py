"""The place of a saved profile in its traces, when a job's files are met one at a time.

What was decided for earlier files is kept on disk, so that a restart changes no id and writes no
second root.
"""

import fcntl
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from io import FileIO
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from otelprof._core.guard import warn_once
from otelprof._core.identity import Identity
from otelprof._core.settings import Settings
from otelprof._ship.profiles.seats import expected_in_group, seat
from otelprof._spool.folder import open_file, prepare_root
from otelprof._traces.placement import Placement
from otelprof._traces.runs import Outline, Run, RunIndex, derived_run_id

_REMEMBERED = 2048
_JOBS_IN_MEMORY = 64
# Enough of a record's end to tell that it is still the same record.
_COMPARED_BYTES = 4096


class _Arrival(Struct):
    outline: Outline
    identity: Identity
    ranks_in_group: int
    roots: frozenset[tuple[int, int]]


_decoder = msgspec.json.Decoder(_Arrival)


class _Job:
    """What a job's arrivals add up to, so that seating one more need not go through them all."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.arrivals: list[_Arrival] = []
        self._by_digest: dict[str, list[_Arrival]] = {}
        self._index = RunIndex(named=settings.run_id is not None)
        # A run goes by the identity of its rank 0.
        self._runs: dict[Identity, Run] = {}
        self._identities: dict[Run, Identity] = {}
        # The steps that have a root, by run and group of ranks.
        self._roots: defaultdict[tuple[Run, int], set[tuple[int, int]]] = defaultdict(set)
        self._next_attempt = 0
        # How much of the record this covers, and the bytes that end there.
        self.read_bytes, self.last_bytes = 0, b""

    def covers(self, added: bytes) -> None:
        self.read_bytes += len(added)
        self.last_bytes = (self.last_bytes + added)[-_COMPARED_BYTES:]

    def recall(self, arrival: _Arrival) -> None:
        run = self._run_of(replace(arrival.identity, rank=0))
        run.admit([arrival.outline], [arrival.identity.rank])
        self._keep(arrival, run)

    def seat(self, outlines: Sequence[Outline]) -> list[_Arrival]:
        settings, known = self._settings, self._by_digest.get(outlines[0].digest, [])
        if len(known) >= len(outlines):
            return known[-len(outlines) :]
        newcomer = Run(outlines)
        run = self._index.nearest(newcomer) or self._run_of(
            Identity(
                run_id=settings.run_id or derived_run_id(outlines[0]),
                attempt=self._next_attempt if settings.run_id else 0,
                world_size=newcomer.world_size,
            )
        )
        for item, rank in zip(outlines, run.admit(outlines), strict=True):
            me = replace(self._identities[run], rank=rank)
            roots = frozenset(item.steps) - self._roots[run, rank // settings.ranks_per_trace]
            if settings.run_id and item.origin.rank is not None and not _is_lowest(rank, settings):
                # Other machines may send this run too, and cannot be asked who came first.
                roots = frozenset()
            sharing = _sharing(item, me, len(outlines), bool(roots), settings)
            self._keep(_Arrival(item, me, sharing, roots), run)
        return self.arrivals[-len(outlines) :]

    def _run_of(self, who: Identity) -> Run:
        if who not in self._runs:
            run = self._runs[who] = Run()
            self._identities[run] = who
            if who.run_id == self._settings.run_id:
                self._next_attempt = max(self._next_attempt, who.attempt + 1)
        return self._runs[who]

    def _keep(self, arrival: _Arrival, run: Run) -> None:
        self.arrivals.append(arrival)
        self._by_digest.setdefault(arrival.outline.digest, []).append(arrival)
        self._index.note(run, [arrival.outline])
        self._roots[run, arrival.identity.rank // self._settings.ranks_per_trace] |= arrival.roots


# By the folder and name of the record, least recently used first.
_jobs: dict[tuple[Path | None, str], _Job] = {}


def seat_arrival(
    outlines: Sequence[Outline], settings: Settings, folder: Path, records: Path | None
) -> list[Placement]:
    """A placement for each outline of one file. Files join if they share a run id or `folder`."""
    key = ascii((settings.run_id or os.path.abspath(folder), settings.ranks_per_trace))
    # JSON cannot hold a path that is not Unicode.
    outlines = [replace(o, path=os.fsencode(o.path).decode(errors="replace")) for o in outlines]
    name = f".arrivals-{sha256(key.encode()).hexdigest()[:16]}"
    with _locked_record(name, records, settings) as file:
        known = _jobs.pop((records, name), None)
        job = _catch_up(known or _Job(settings), file, settings)
        written = len(job.arrivals)
        mine = job.seat(outlines)
        if written > 2 * _REMEMBERED:
            kept, job, written = job.arrivals[written - _REMEMBERED :], _Job(settings), 0
            for arrival in kept:
                job.recall(arrival)
        if file is not None:
            _append(job, job.arrivals[written:], file)
    _jobs[records, name] = job
    if len(_jobs) > _JOBS_IN_MEMORY:
        del _jobs[next(iter(_jobs))]
    return [seat(a.outline, a.identity, settings, a.ranks_in_group, a.roots) for a in mine]


def _is_lowest(rank: int, settings: Settings) -> bool:
    first = rank - rank % settings.ranks_per_trace
    return not any(first <= other < rank for other in settings.profile_ranks or (first,))


def _sharing(item: Outline, me: Identity, in_file: int, first: bool, settings: Settings) -> int:
    """What to divide a trace's bytes by, before it is known who else will come."""
    most = settings.ranks_per_trace
    if me.world_size:
        return expected_in_group(me, settings)
    origin = item.origin
    if origin.rank is None and not (origin.host or item.in_jax_layout or settings.run_id):
        return min(in_file, most)
    # Most such jobs have one process, so the first gets half, and any others share the rest.
    return min(2, most) if first else max(1, 2 * (most - 1))


@contextmanager
def _locked_record(name: str, records: Path | None, settings: Settings) -> Iterator[FileIO | None]:
    try:
        descriptor = open_file((records or prepare_root(settings)) / name, os.O_RDWR | os.O_CREAT)
    except OSError as error:
        warn_once(
            "arrivals",
            f"cannot record which profiles were sent ({error}), so after a restart the ranks of a "
            "step that was half sent may get separate traces",
        )
        yield None
        return
    with FileIO(descriptor, "r+") as file:
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        yield file


def _catch_up(job: _Job, file: FileIO | None, settings: Settings) -> _Job:
    """Take in what others have added to the record, or all of it if they have rewritten it."""
    if file is None:
        return job
    file.seek(job.read_bytes - len(job.last_bytes))
    if file.read(len(job.last_bytes)) != job.last_bytes:
        job = _Job(settings)
        file.seek(0)
    added = file.readall()
    for line in added.splitlines():
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            job.recall(_decoder.decode(line))
    job.covers(added)
    return job


def _append(job: _Job, arrivals: list[_Arrival], file: FileIO) -> None:
    # A line starts with its break, so that one torn by a full disk spoils no other.
    lines = b"".join(b"\n" + msgspec.json.encode(arrival) for arrival in arrivals)
    with suppress(OSError):
        file.truncate(file.seek(job.read_bytes))
        job.covers(lines[: file.write(lines)])
