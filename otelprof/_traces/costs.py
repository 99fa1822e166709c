"""Adds up a step's time by operator and kernel."""

from collections.abc import Sequence

from otelprof._core import attributes as names
from otelprof._core.model import DEVICE_KINDS, Lane, Site, Slice
from otelprof._core.totals import Cost, Costs
from otelprof._traces.phases import phase_of


def shapes_of(piece: Slice) -> list[str]:
    """Those of its inputs that are tensors."""
    shapes = piece.attributes.get(names.INPUT_SHAPES)
    return [str(shape) for shape in shapes if shape != "[]"] if isinstance(shapes, tuple) else []


def add_costs(costs: Costs, slices: Sequence[Slice]) -> None:
    """Add one step's operators and kernels. A kernel has the shapes of the op that launched it."""
    hosts: dict[Lane, list[Slice]] = {}
    kernels = []
    sites = {piece.site for piece in slices}
    operators = {site for site in sites if site.kind == "op"}
    if not any(site.kind in ("op", *DEVICE_KINDS) for site in sites):
        # In another tool's trace, its events stand in for operators.
        operators = {site for site in sites if site.kind == "other" and not phase_of(site)}
    for piece in slices:
        if piece.site.kind in DEVICE_KINDS:
            kernels.append(piece)
        elif piece.site in operators or piece.site.kind == "launch":
            hosts.setdefault(piece.site.lane, []).append(piece)

    known: dict[Site, str] = {}

    def shapes(piece: Slice) -> str:
        if piece.detail:
            return " ".join(shapes_of(piece))
        if piece.site not in known:
            known[piece.site] = " ".join(shapes_of(piece))
        return known[piece.site]

    def count(kind: str, piece: Slice, shape: str) -> Cost:
        key = kind, piece.site.name, shape
        cost = costs.get(key) or costs.setdefault(key, Cost())
        cost.calls += 1
        cost.total_ns += piece.end_ns - piece.start_ns
        cost.self_ns += piece.end_ns - piece.start_ns
        return cost

    launched_with: dict[int, str] = {}
    for lane, pieces in hosts.items():
        pieces.sort(key=lambda piece: (piece.start_ns, -piece.end_ns, piece.site.kind != "op"))
        enclosing: list[tuple[int, Cost, str]] = []
        for piece in pieces:
            while enclosing and (enclosing[-1][0] <= piece.start_ns or not lane.nests):
                enclosing.pop()
            if piece.site in operators:
                end_ns = piece.end_ns
                if enclosing:
                    end_ns = min(end_ns, enclosing[-1][0])
                    enclosing[-1][1].self_ns -= end_ns - piece.start_ns
                shape = shapes(piece)
                enclosing.append((end_ns, count("op", piece, shape), shape))
            if piece.flow and enclosing:
                launched_with[piece.flow] = enclosing[-1][2]
    for piece in kernels:
        count("kernel", piece, shapes(piece) or launched_with.get(piece.cause, ""))
