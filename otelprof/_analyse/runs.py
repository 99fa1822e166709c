"""Which saved profiles are of one run, and which rank each is.

Files do not name their run. Two are taken for ranks of one if they agree on the world size, differ
in rank, share a step and were recorded at about the same time. They are taken for windows of one
if the same process recorded different steps. One rank never has the same step twice in a run.
"""

import itertools
import os
from collections.abc import Iterable, Sequence
from hashlib import sha256
from operator import attrgetter
from pathlib import PurePath
from typing import NamedTuple

from msgspec import Struct

from otelprof._identity import Identity
from otelprof._map.steps import distinct_steps
from otelprof._model import Origin, Timeline

_SECOND = 10**9
# A stated rank, or else what tells the process apart.
Member = int | tuple[str | None, int | None, str, int]


class Outline(Struct, frozen=True):
    """What grouping needs to know of one process's timeline."""

    path: str
    # Its place among the file's timelines.
    index: int
    # Of the file's content, where that is known.
    digest: str
    origin: Origin
    start_ns: int
    end_ns: int
    # (number, lap) pairs.
    steps: tuple[tuple[int, int], ...]
    slices: int

    @property
    def in_jax_layout(self) -> bool:
        return PurePath(self.path).parts[-4:-2] == ("plugins", "profile")

    @property
    def folder(self) -> str:
        """The folder that the job named. JAX makes a new one below it for each window."""
        return str(PurePath(self.path).parents[3 if self.in_jax_layout else 0])


def outline(
    path: str | os.PathLike[str], index: int, timeline: Timeline, digest: str = ""
) -> Outline:
    times = [mark.time_ns for mark in timeline.marks]
    for intervals in (timeline.steps, timeline.slices):
        if intervals:
            times.append(min(map(attrgetter("start_ns"), intervals)))
            times.append(max(map(attrgetter("end_ns"), intervals)))
    return Outline(
        os.path.abspath(path),
        index,
        digest,
        timeline.origin,
        min(times, default=0),
        max(times, default=0),
        tuple((step.number, step.lap) for step in distinct_steps(timeline.steps)),
        len(timeline.slices),
    )


class _Evidence(NamedTuple):
    same_folder: bool
    gap_ns: float


# Strongest first, so that ranks find each other before a neighbouring run can claim one of them.
# The wider gaps allow for hosts whose clocks disagree.
_ROUNDS = (
    _Evidence(True, _SECOND),
    _Evidence(False, 60 * _SECOND),
    _Evidence(True, 7200 * _SECOND),
)
_USERS_WORD = _Evidence(False, float("inf"))


class Run:
    """Starts as the processes of one file, and takes in others."""

    def __init__(self, outlines: Sequence[Outline]) -> None:
        self.members: dict[Member, list[Outline]] = {}
        self.world_size: int | None = None
        self.folders: set[str] = set()
        # When each step ran. Profiles with no steps count as the step `None`.
        self._periods: dict[tuple[int, int] | None, tuple[int, int]] = {}
        for item in outlines:
            self._add(item)

    @property
    def outlines(self) -> list[Outline]:
        return [item for items in self.members.values() for item in items]

    def take(self, other: "Run") -> None:
        for item in other.outlines:
            self._add(item)

    def _add(self, item: Outline) -> None:
        origin = item.origin
        member: Member | None = origin.rank
        if member is None or any(m.path == item.path for m in self.members.get(member, ())):
            member = (origin.host, origin.pid, item.folder, item.index * (origin.pid is None))
        self.members.setdefault(member, []).append(item)
        self.world_size = self.world_size or origin.world_size
        self.folders.add(item.folder)
        for step in item.steps or (None,):
            start, end = self._periods.get(step, (item.start_ns, item.end_ns))
            self._periods[step] = (min(start, item.start_ns), max(end, item.end_ns))

    def distance(self, other: "Run", evidence: _Evidence, named: bool) -> tuple[int, int] | None:
        """How far `other` is from being part of this run, or None if it cannot be."""
        if self.world_size and other.world_size and self.world_size != other.world_size:
            return None
        if evidence.same_folder and self.folders.isdisjoint(other.folders):
            return None
        common = other.members.keys() & self.members.keys()
        pairs = [(a, b) for m in common for a in self.members[m] for b in other.members[m]]
        if any(_clash(a, b) for a, b in pairs):
            return None
        gaps = [_gap(self._periods[s], p) for s, p in other._periods.items() if s in self._periods]
        if any(_continues(a, b) for a, b in pairs) and not gaps:
            return (-(1 << 30), 0)
        if evidence is _USERS_WORD:
            strangers = other.members.keys() - self.members.keys()
            fits = all(isinstance(member, int) for member in strangers)
        elif pairs:
            fits = all(_continues(a, b) for a, b in pairs)
        else:
            fits = bool(gaps) and self._may_be_peers(other, min(gaps), evidence, named)
        if not fits:
            return None
        folders = (min(self.folders), min(other.folders))
        return (-len(os.path.commonpath(folders)), min(gaps, default=0))

    def _may_be_peers(self, other: "Run", gap_ns: int, evidence: _Evidence, named: bool) -> bool:
        mine, theirs = (next(iter(run.members.values()))[0] for run in (self, other))
        stated = [item.origin.rank is not None for item in (mine, theirs)]
        if any(stated):
            return all(stated) and gap_ns <= evidence.gap_ns
        # With no ranks there is only the clock to go by, and a sweep's jobs also run side by side.
        hosts = {mine.origin.host, theirs.origin.host} - {None}
        hinted = named or (mine.in_jax_layout and theirs.in_jax_layout)
        return gap_ns <= _SECOND and (hinted or (evidence.same_folder and len(hosts) == 2))

    def ranks(self, given: Iterable[tuple[Outline, int]] = ()) -> dict[Outline, int]:
        """Stated ranks and those `given` before are kept. Other processes get the lowest left."""
        earlier = dict(given)
        ranks = {
            member: member if isinstance(member, int) else earlier.get(items[0])
            for member, items in self.members.items()
        }
        taken = set(ranks.values())
        free = (rank for rank in itertools.count() if rank not in taken)
        found = {}
        for member in sorted(ranks, key=lambda member: _place(self.members[member][0])):
            rank = ranks[member]
            found.update(dict.fromkeys(self.members[member], next(free) if rank is None else rank))
        return found


def _place(item: Outline) -> tuple[list[str], int]:
    """In order of name, with `host2` before `host10`."""
    runs = itertools.groupby(item.path, str.isdigit)
    return ["".join(run).zfill(24 * digits) for digits, run in runs], item.index


def _gap(one: tuple[int, int], other: tuple[int, int]) -> int:
    return max(0, max(one[0], other[0]) - min(one[1], other[1]))


def _clash(one: Outline, other: Outline) -> bool:
    overlap = max(one.start_ns, other.start_ns) < min(one.end_ns, other.end_ns)
    same_start = one.start_ns == other.start_ns
    return overlap or same_start or not set(one.steps).isdisjoint(other.steps)


def _continues(one: Outline, other: Outline) -> bool:
    """Whether two profiles of one rank, which do not clash, are windows of one process."""
    return one.origin == other.origin and one.folder == other.folder


def nearest(runs: Iterable[Run], newcomer: Run, named: bool) -> Run | None:
    """The run that `newcomer` belongs to. `named` means that the user gave them all one run id."""
    runs = list(runs)
    found = (_nearest(runs, newcomer, evidence, named) for evidence in _rounds(named))
    return next(filter(None, found), None)


def _rounds(named: bool) -> tuple[_Evidence, ...]:
    return (*_ROUNDS, _USERS_WORD) if named else _ROUNDS


def _nearest(runs: list[Run], newcomer: Run, evidence: _Evidence, named: bool) -> Run | None:
    distances = ((run.distance(newcomer, evidence, named), -at) for at, run in enumerate(runs))
    best = min((pair for pair in distances if pair[0] is not None), default=None)
    return None if best is None else runs[-best[1]]


def derived_run_id(item: Outline) -> str:
    return "file-" + (item.digest or sha256(os.fsencode(item.path)).hexdigest())[:16]


def group_runs(outlines: Sequence[Outline], run_id: str | None = None) -> list[Identity]:
    """An identity for each outline. Runs that are given one `run_id` differ in their attempt."""
    files: dict[str, list[Outline]] = {}
    for item in sorted(outlines, key=lambda item: (item.start_ns, item.path)):
        files.setdefault(item.path, []).append(item)
    runs = [Run(sorted(items, key=attrgetter("index"))) for items in files.values()]
    for evidence in _rounds(run_id is not None):
        merged: list[Run] = []
        for run in runs if evidence.same_folder else sorted(runs, key=lambda r: min(r.folders)):
            if host := _nearest(merged, run, evidence, run_id is not None):
                host.take(run)
            else:
                merged.append(run)
        runs = sorted(merged, key=lambda run: min(item.start_ns for item in run.outlines))

    identities = {}
    for attempt, run in enumerate(runs):
        ranks = run.ranks()
        # Named after its first window, so that sending the folder again as it grows keeps the ids.
        first = min(ranks, key=lambda item: (ranks[item], item.start_ns))
        for item, rank in ranks.items():
            identities[item] = Identity(
                run_id=run_id or derived_run_id(first),
                attempt=attempt if run_id else 0,
                rank=rank,
                world_size=run.world_size,
            )
    return [identities[item] for item in outlines]
