"""Tying work that ran late, on a device or another thread, to the call that asked for it."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable

from otelprof._core.model import Slice
from otelprof._read.xplane.host import Host, Node
from otelprof._read.xplane.sites import Sites
from otelprof._read.xplane.space import Event, id_of

# More threads than this do not run one op at the same moment.
_MOST_DEVICES = 64


class Index:
    """Nodes by key, in order of time, since ids are reused."""

    def __init__(self, keyed: Iterable[tuple[Hashable, Node]]) -> None:
        self._nodes: dict[Hashable, list[Node]] = defaultdict(list)
        for key, node in sorted(keyed, key=lambda pair: pair[1].event.start_ns):
            self._nodes[key].append(node)

    def before(self, key: Hashable, time_ns: int, most: int = 1) -> list[Node]:
        """The last nodes to start by that time, latest first."""
        nodes = self._nodes.get(key, [])
        end = bisect_right(nodes, time_ns, key=lambda node: node.event.start_ns)
        return nodes[max(0, end - most) : end][::-1]

    def nearest(self, key: Hashable, time_ns: int) -> list[Node]:
        """The same for a device's clock, which can be a little behind the host's."""
        return self.before(key, time_ns) or self._nodes.get(key, [])[:1]


def link_work(host: Host, device_work: list[tuple[Event, Slice]], sites: Sites) -> None:
    producers = Index((_context(n.event, "_p"), n) for n in host.nodes if "_p" in n.event.stats)
    launches = Index(
        (node.event.stats["correlation_id"], node)
        for node in host.nodes
        if node.slice.site.kind == "launch"
    )
    for event, item in device_work:
        if "correlation_id" in event.stats:
            causes = launches.nearest(event.stats["correlation_id"], event.start_ns)
        else:
            causes = producers.nearest(_context(event, "_c"), event.start_ns)
        if causes:
            sites.link(causes[0].slice, item)
    for node in host.nodes:
        if node.parent is None and node.slice.site.kind != "range":
            causes = producers.before(_context(node.event, "_c"), node.event.start_ns - 1)
            cause = causes[0] if causes else submitter_of(node, host)
            if cause is not None and (
                not causes or cause.slice.site.lane is not node.slice.site.lane
            ):
                sites.link(cause.slice, node.slice)
    _link_thunks(host, sites)


def submitter_of(node: Node, host: Host) -> Node | None:
    """What was running when the thread-pool task of this node was submitted."""
    submitter = host.submitters.get(node.task) if node.task else None
    if isinstance(submitter, Node) and submitter.event.start_ns < node.event.start_ns:
        return submitter
    return None


def _context(event: Event, side: str) -> Hashable:
    number = id_of(event.stats.get(side))
    # An event with no id matches nothing, not even another that has none.
    return side if number is None else (event.stats.get(side + "t", 0), number)


def _link_thunks(host: Host, sites: Sites) -> None:
    """A GPU op shows on the host as a bare name, and its launch may be on another line."""
    launches = [
        n for n in host.nodes if n.slice.site.kind == "launch" and "hlo_op" in n.event.stats
    ]
    wanted = {launch.event.stats["hlo_op"] for launch in launches}
    thunks = Index(
        (node.event.type.name, node)
        for node in host.nodes
        if node.event.type.name in wanted and node.slice.site.kind == "other"
    )
    # Each thread launches on one line, which tells apart the devices that run an op together.
    threads: dict[object, object] = {}
    for launch in launches:
        stats, line = launch.event.stats, launch.slice.site.lane
        around = [
            node
            for node in thunks.before(stats["hlo_op"], launch.event.start_ns, _MOST_DEVICES)
            if node.event.end_ns >= launch.event.end_ns
        ]
        mine = [n for n in around if n.slice.site.lane in (line, threads.get(line))] or around
        if not mine:
            continue
        thunk = mine[0]
        threads[line] = lane = thunk.slice.site.lane
        program = {
            key: stats[key] for key in ("hlo_op", "hlo_module", "program_id") if key in stats
        }
        described = Event(thunk.event.type, 0, 0, thunk.event.stats | program)
        thunk.slice.site = sites.slice(described, "op", lane).site
        if lane is not line:
            sites.link(thunk.slice, launch.slice)
