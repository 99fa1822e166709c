"""Programs that XLA ran on the CPU: a span for each run, under the call that dispatched it."""

import re
from collections import defaultdict

from msgspec import Struct

from otelprof._core import attributes as names
from otelprof._core.model import Detail, Lane, Slice
from otelprof._read.xplane.host import Host, Node
from otelprof._read.xplane.links import Index, submitter_of
from otelprof._read.xplane.sites import Sites
from otelprof._read.xplane.space import id_of

_DISPATCH = re.compile(r"Executable::Execute(?:Helper\w*)?(?: \(.*\))?\Z")
# An op's end marker follows it at once, unless the op handed its work to a thread pool.
_HANDED_OVER_NS = 20_000


class _Run(Struct, eq=False):
    module: str
    first: Node
    slice: Slice
    call: Node | None = None


def link_cpu_runs(host: Host, sites: Sites) -> list[Slice]:
    """Puts each op under a new slice for its run, and returns those."""
    groups: dict[object, list[Node]] = defaultdict(list)
    for node in host.nodes:
        stats = node.event.stats
        if node.slice.site.kind == "op" and "hlo_op" in stats and "run_id" in stats:
            groups[stats.get("program_id"), stats["run_id"], stats.get("device_ordinal")].append(
                node
            )
    lane = Lane(nests=False)
    runs = sorted(
        (_run(ops, host, sites, lane) for ops in groups.values()), key=lambda r: r.slice.start_ns
    )
    calls = sorted(filter(_is_call, host.nodes), key=lambda node: node.event.start_ns)
    _find_recorded_calls(runs, calls, host)
    _pair_by_order(runs, calls)
    for run in runs:
        if run.call is not None:
            sites.link(run.call.slice, run.slice)
    return [run.slice for run in runs]


def _is_call(node: Node) -> bool:
    return (
        node.parent is not None
        and _DISPATCH.search(node.event.type.name) is not None
        and _DISPATCH.search(node.parent.event.type.name) is None
    )


def _run(ops: list[Node], host: Host, sites: Sites, lane: Lane) -> _Run:
    first = min(ops, key=lambda node: node.event.start_ns)
    stats = first.event.stats
    module = str(stats.get("hlo_module", "XLA module"))
    attributes = ((names.CATEGORY, "XLA Modules"), (names.HLO_MODULE, module))
    detail = Detail(
        tuple((names.ARGS_PREFIX + k, stats[k]) for k in ("run_id", "device_ordinal") if k in stats)
    )
    whole = Slice(
        sites.plain(module, "other", lane, attributes), first.event.start_ns, 0, detail=detail
    )
    members = set(ops)
    for op in ops:
        item = op.slice
        end_ns = host.op_ends.get(id_of(op.event.stats.get("_p")), 0)
        if end_ns > item.end_ns + _HANDED_OVER_NS:
            # Its thread has gone on to other ops, which are not its children.
            item.end_ns = end_ns
            item.site = sites.plain(item.site.name, "op", lane, item.site.attributes)
        whole.end_ns = max(whole.end_ns, item.end_ns)
        sites.link(op.parent.slice if op.parent and op.parent in members else whole, item)
    return _Run(module, first, whole)


def _find_recorded_calls(runs: list[_Run], calls: list[Node], host: Host) -> None:
    """A call names its run's id, or ran it itself, or gave it straight to a thread pool."""
    by_id = Index((id_of(call.event.stats.get("run_id")), call) for call in calls)
    known = set(calls)
    for run in runs:
        number = id_of(run.first.event.stats["run_id"])
        if number is not None and (named := by_id.before(number, run.slice.start_ns)):
            run.call = named[0]
            continue
        node = run.first.parent or submitter_of(run.first, host)
        while node is not None and node not in known and "hlo_op" not in node.event.stats:
            node = node.parent
        if node in known and _key(node.function) == _key(run.module):
            run.call = node


def _pair_by_order(runs: list[_Run], calls: list[Node]) -> None:
    """A run that had to wait for its inputs has no link, but a function's runs keep their order."""
    taken = {run.call for run in runs}
    free: dict[str, list[Node]] = defaultdict(list)
    for call in calls:
        if call not in taken:
            free[_key(call.function)].append(call)
    by_module: dict[str, list[_Run]] = defaultdict(list)
    for run in runs:
        by_module[_key(run.module)].append(run)
    for key, alike in by_module.items():
        linked = next((index for index, run in enumerate(alike) if run.call), len(alike))
        pivot = alike[linked].call if linked < len(alike) else None
        earlier = [c for c in free[key] if pivot is None or c.event.start_ns < pivot.event.start_ns]
        later = free[key][len(earlier) :][::-1]
        # Count on from the first known pair. Before it, count back: the first runs may have been
        # dispatched before the recording began.
        for run in alike[linked:]:
            if run.call is None and later and later[-1].event.start_ns <= run.slice.start_ns:
                run.call = later.pop()
        for run in reversed(alike[:linked]):
            while earlier and earlier[-1].event.start_ns > run.slice.start_ns:
                earlier.pop()
            run.call = earlier.pop() if earlier else None


def _key(name: str) -> str:
    """What `<lambda>` and its module `jit__lambda` have in common."""
    return re.sub(r"\A(?:p?jit)+", "", re.sub(r"[\W_]", "", name, flags=re.ASCII))
