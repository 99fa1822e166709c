"""The place of each saved profile in its traces, when all the files are known at once."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from otelprof._core.identity import Identity, configured_resource, resource_of
from otelprof._core.model import Value
from otelprof._core.settings import Settings
from otelprof._traces.placement import Placement
from otelprof._traces.runs import Outline, group_runs


def seat_all(
    outlines: Sequence[Outline],
    settings: Settings,
    *,
    step_range: str | None = None,
    shift_to_ns: int | None = None,
    links: tuple[tuple[bytes, bytes], ...] = (),
) -> list[Placement]:
    """A placement for each outline. `shift_to_ns` moves each run so that it ends then."""
    identities = group_runs(outlines, settings.run_id)
    ends: dict[Identity, int] = {}
    groups: defaultdict[tuple[Identity, int], set[int]] = defaultdict(set)
    root_writers: dict[tuple[Identity, int, tuple[int, int]], int] = {}
    for item, who in zip(outlines, identities, strict=True):
        run, group = replace(who, rank=0), who.rank // settings.ranks_per_trace
        ends[run] = max(ends.get(run, item.end_ns), item.end_ns)
        groups[run, group].add(who.rank)
        for step in item.steps:
            lowest = root_writers.get((run, group, step), who.rank)
            root_writers[run, group, step] = min(lowest, who.rank)

    placements = []
    for item, who in zip(outlines, identities, strict=True):
        run, group = replace(who, rank=0), who.rank // settings.ranks_per_trace
        sharing = len(groups[run, group])
        if settings.run_id:
            # Under the same run id, the other ranks may be sent from other machines.
            sharing = max(sharing, expected_in_group(who, settings))
        shift_ns = 0 if shift_to_ns is None else shift_to_ns - ends[run]
        # Spans with other times or parents must not take the ids of those sent before.
        launch = f"{step_range or ''}/{shift_ns}" if step_range or shift_ns else ""
        roots = frozenset(s for s in item.steps if root_writers[run, group, s] == who.rank)
        placement = seat(item, replace(who, launch=launch), settings, sharing, roots)
        placements.append(replace(placement, shift_ns=shift_ns, links=links))
    return placements


def expected_in_group(who: Identity, settings: Settings) -> int:
    """How many ranks the world size puts in this rank's group."""
    first = who.rank - who.rank % settings.ranks_per_trace
    return max(1, min(settings.ranks_per_trace, (who.world_size or 0) - first))


def seat(
    item: Outline,
    who: Identity,
    settings: Settings,
    ranks_in_group: int,
    roots: frozenset[tuple[int, int]],
) -> Placement:
    who = replace(who, role=settings.role)
    recorded = {"host.name": item.origin.host, "process.pid": item.origin.pid}
    known: dict[str, Value] = {key: value for key, value in recorded.items() if value is not None}
    return Placement(
        identity=who,
        nonce=f"{item.digest}/{item.index}".encode(),
        ranks_per_trace=settings.ranks_per_trace,
        max_trace_bytes=settings.max_trace_bytes,
        ranks_in_group=ranks_in_group,
        writes_root=roots,
        resource=resource_of(who, known | configured_resource(settings.service_name)),
    )
