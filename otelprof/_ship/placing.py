"""The place of a recorded rank in its traces. Ranks work it out alike, without asking."""

from otelprof._core.identity import resource_of
from otelprof._ship.journal.lots import Lot
from otelprof._spool.documents import Manifest, Policy
from otelprof._spool.records import Identified
from otelprof._traces.placement import Placement


def place(lot: Lot, manifest: Manifest, identified: Identified) -> Placement:
    """Also marks the steps of `lot` that cannot count on another rank's root."""
    identity, policy = identified.identity, manifest.policy
    group = _group(identified, policy)
    profiled = [rank for rank in group if not policy.profile_ranks or rank in policy.profile_ranks]
    # A stock profiler's handler ships on whichever ranks the job runs it.
    writes_root = identity.rank <= min(profiled, default=identity.rank)
    for period in lot.periods:
        if not writes_root and (period.unfinished or period.failure is not None):
            period.alone = True
    anyone = any(period.alone or period.captured or period.supplement for period in lot.periods)
    return Placement(
        identity=identity,
        profiler=manifest.profiler,
        nonce=manifest.nonce + lot.key.encode(),
        ranks_per_trace=policy.ranks_per_trace,
        max_trace_bytes=policy.max_trace_bytes,
        ranks_in_group=len(group if anyone else profiled),
        writes_root=writes_root,
        links=manifest.links,
        resource=resource_of(identity, manifest.resource),
        limits=manifest.limits,
    )


def _group(identified: Identified, policy: Policy) -> range:
    identity = identified.identity
    if not identified.shared:
        return range(identity.rank, identity.rank + 1)
    first = identity.rank - identity.rank % policy.ranks_per_trace
    end = first + policy.ranks_per_trace
    return range(first, max(min(end, identity.world_size or end), identity.rank + 1))
