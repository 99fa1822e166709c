"""The place of a saved profile in its traces, when a job's files are met one at a time.

What was decided for earlier files is kept on disk, so that a restart changes no id and writes no
second root.
"""

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from otelprof._analyse.runs import Outline, Run, derived_run_id, nearest
from otelprof._guard import warn_once
from otelprof._identity import Identity
from otelprof._map.placement import Placement
from otelprof._settings import Settings
from otelprof._ship.seats import expected_in_group, seat
from otelprof._spool.folder import open_file, prepare_root

_REMEMBERED = 2048
_JOBS_IN_MEMORY = 16


class _Arrival(Struct):
    outline: Outline
    identity: Identity
    ranks_in_group: int
    roots: frozenset[tuple[int, int]]


_decoder = msgspec.json.Decoder(_Arrival)
# Stands in for records that cannot be written.
_in_memory: dict[str, list[_Arrival]] = {}


def seat_arrival(
    outlines: Sequence[Outline], settings: Settings, folder: Path, records: Path | None
) -> list[Placement]:
    """A placement for each outline of one file. Files join if they share a run id or `folder`."""
    job = ascii((settings.run_id or os.path.abspath(folder), settings.ranks_per_trace))
    # JSON cannot hold a path that is not Unicode.
    outlines = [replace(o, path=os.fsencode(o.path).decode(errors="replace")) for o in outlines]
    name = f".arrivals-{sha256(job.encode()).hexdigest()[:16]}"
    with _record(name, records, settings) as earlier:
        mine = [arrival for arrival in earlier if arrival.outline.digest == outlines[0].digest]
        if len(mine) != len(outlines):
            mine = _decide(outlines, earlier, settings)
            earlier += mine
    return [seat(a.outline, a.identity, settings, a.ranks_in_group, a.roots) for a in mine]


def _decide(
    outlines: Sequence[Outline], earlier: list[_Arrival], settings: Settings
) -> list[_Arrival]:
    by_run: dict[Identity, list[_Arrival]] = {}
    for arrival in earlier:
        by_run.setdefault(replace(arrival.identity, rank=0), []).append(arrival)
    runs = {Run([arrival.outline for arrival in group]): who for who, group in by_run.items()}
    newcomer = Run(outlines)
    run = nearest(runs, newcomer, named=settings.run_id is not None)
    if run:
        run.take(newcomer)
        who = runs[run]
    else:
        run = newcomer
        attempts = [other.attempt + 1 for other in by_run if other.run_id == settings.run_id]
        who = Identity(
            run_id=settings.run_id or derived_run_id(outlines[0]),
            attempt=max(attempts, default=0),
            world_size=run.world_size,
        )
    peers = by_run.get(who, [])
    ranks = run.ranks((arrival.outline, arrival.identity.rank) for arrival in peers)

    decided: list[_Arrival] = []
    for item in outlines:
        me = replace(who, rank=ranks[item])
        group = me.rank // settings.ranks_per_trace
        mates = [a for a in peers + decided if a.identity.rank // settings.ranks_per_trace == group]
        roots = frozenset(item.steps).difference(*(mate.roots for mate in mates))
        if settings.run_id and item.origin.rank is not None and not _is_lowest(me.rank, settings):
            # Other machines may send this run too, and cannot be asked who came first.
            roots = frozenset()
        sharing = _sharing(item, me, len(outlines), bool(roots), settings)
        decided.append(_Arrival(item, me, sharing, roots))
    return decided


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
def _record(name: str, records: Path | None, settings: Settings) -> Iterator[list[_Arrival]]:
    """The earlier arrivals, locked. What is appended to them is kept."""
    try:
        descriptor = open_file((records or prepare_root(settings)) / name, os.O_RDWR | os.O_CREAT)
        file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115
    except OSError as error:
        warn_once(
            "arrivals",
            f"cannot record which profiles were sent ({error}), so after a restart the ranks of a "
            "step that was half sent may get separate traces",
        )
        _in_memory[name] = _in_memory.pop(name, [])[-_REMEMBERED:]
        if len(_in_memory) > _JOBS_IN_MEMORY:
            del _in_memory[next(iter(_in_memory))]
        yield _in_memory[name]
        return
    with file:
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        arrivals = []
        for line in file.readall().splitlines():
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                arrivals.append(_decoder.decode(line))
        known = len(arrivals)
        yield arrivals
        with suppress(OSError):
            if known > 2 * _REMEMBERED:
                file.truncate(file.seek(0))
                known -= _REMEMBERED
            # A line starts with its break, so that one torn by a full disk spoils no other.
            file.write(b"".join(b"\n" + msgspec.json.encode(a) for a in arrivals[known:]))
