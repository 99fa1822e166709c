"""Works out a process's identity, agreeing with its peers where a process group exists."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from otelprof._core.guard import warn_once
from otelprof._core.identity import Identity
from otelprof._core.settings import Settings
from otelprof._core.threads import call_within
from otelprof._record.launchers import Launch, detect_launch
from otelprof._record.values import text
from otelprof._spool.folder import spool_root
from otelprof._spool.launch_log import count_earlier
from otelprof._spool.records import Identified

_AGREE_TIMEOUT_S = 2.0
_KEY = "otelprof/launch"


class Group(NamedTuple):
    """A framework's process group. Neither call waits for another rank."""

    rank: int
    world_size: int
    # (key, expected, value): store the value if the key holds `expected`, where "" means absent.
    # Returns what the key holds afterwards.
    compare_set: Callable[[str, str, str], str]
    # Adds one to a key and returns the sum. Only for a store that outlives a restart.
    increment: Callable[[str], int] | None = None


class _Agreement(Struct):
    nonce: str
    run_id: str
    attempt: int
    made_at: float


class Parent(NamedTuple):
    """The process of the job that started this one."""

    nonce: str
    # The place that it, or a process above it, holds as a rank.
    taken: Launch | None = None
    spool: Path | None = None
    max_spool_bytes: int = 0


class Membership(Struct):
    """What this process has learnt of its place in the job."""

    nonce: str
    started_at: float
    agreement: _Agreement | None = None
    # The rank and the world's size, once the group has been asked.
    place: tuple[int, int] | None = None
    parent: Parent | None = None
    # A forked child has its parent's group, and must keep off that group's connections.
    inherited_group: bool = False
    # What the environment said, once this process had shown itself to be that rank.
    taken: Launch | None = None
    # How many launches this machine has seen that look like this one.
    earlier_launches: int | None = None


def _agree(process: Membership, group: Group, launch: Launch) -> _Agreement:
    def propose(expected: str, run_id: str, attempt: int) -> tuple[str, _Agreement]:
        mine = _Agreement(process.nonce, launch.run_id or run_id, attempt, time.time())
        stored = group.compare_set(_KEY, expected, msgspec.json.encode(mine).decode())
        return stored, msgspec.json.decode(stored, type=_Agreement)

    stored, agreed = propose("", process.nonce, launch.attempt)
    if group.increment is None:
        return agreed
    # torchrun keeps its store over a restart, and counts restarts by node. So the stored value is
    # an earlier attempt's if this rank has used it before, or if it predates a restart seen here.
    used = group.increment(f"{_KEY}/{agreed.nonce}/{group.rank}") > 1
    if used or (launch.attempt > agreed.attempt and agreed.made_at < process.started_at):
        _, agreed = propose(stored, agreed.run_id, max(launch.attempt, agreed.attempt + 1))
        group.increment(f"{_KEY}/{agreed.nonce}/{group.rank}")
    return agreed


def _join(process: Membership, group: Group, launch: Launch) -> None:
    """Ask the store once in this process's life, on a thread, because it may never answer."""
    answers: list[_Agreement] = []

    def ask() -> None:
        try:
            answers.append(_agree(process, group, launch))
        except Exception as error:
            warn_once("store", f"the process group's store failed: {error}")

    process.place = (group.rank, group.world_size)
    if group.world_size > 1:
        call_within(_AGREE_TIMEOUT_S, ask)
        process.agreement = answers[0] if answers else None


def identify(
    process: Membership, settings: Settings, group: Group | None, for_good: bool = False
) -> Identified:
    """`for_good` says that the job is past its start-up, so that no group is still to come."""
    launch, parent = detect_launch(), process.parent
    if process.inherited_group:
        group = None
    if for_good or group is not None:
        process.taken = launch
    if parent is not None and launch == parent.taken:
        launch = Launch()  # A rank's helper has that rank's variables.
    if group is not None and (process.place is None or process.place[1] == 1):
        _join(process, group, launch)
    # A group of one inside a larger launch says nothing about the launch.
    if process.place and (process.place[1] > 1 or launch.source is None):
        rank, world_size = process.place
        local_rank = launch.local_rank if rank == launch.rank else None
        launch = launch._replace(
            source="group", rank=rank, world_size=world_size, local_rank=local_rank
        )
    if agreed := process.agreement:
        launch = launch._replace(run_id=agreed.run_id, attempt=agreed.attempt, nonce=agreed.nonce)
    alone = launch.source is None or launch.world_size == 1
    if parent is not None and not (alone or process.agreement or launch.spans_machines):
        # The ranks of a launcher of the user's own have their parent in common.
        launch = launch._replace(run_id=launch.run_id or parent.nonce)
    named = settings.run_id or launch.run_id
    if named and not (alone or process.agreement):
        if for_good and process.earlier_launches is None:
            alike = named, launch.attempt, settings.run_attempt, launch.nonce, launch.world_size
            who = launch.rank, process.nonce
            process.earlier_launches = count_earlier(spool_root(settings), alike, *who)
        if process.earlier_launches:
            launch = launch._replace(nonce=f"{launch.nonce}+{process.earlier_launches}")
    identity = Identity(
        run_id=text(named or process.nonce),
        attempt=launch.attempt if settings.run_attempt is None else settings.run_attempt,
        launch=text(launch.nonce) if named and not alone else process.nonce,
        rank=launch.rank,
        local_rank=0 if alone and launch.local_rank is None else launch.local_rank,
        world_size=1 if alone else launch.world_size,
        role=settings.role and text(settings.role),
    )
    return Identified(identity, shared=alone or bool(named))
