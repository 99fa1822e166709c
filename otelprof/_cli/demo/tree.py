"""One step's trace as a tree, from the requests that the receiver was sent."""

from collections.abc import Iterable
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from rich.text import Text
from rich.tree import Tree

from otelprof._core import attributes as names
from otelprof._otlp.decode import attributes_of, scopes_of
from otelprof._report.text import plain
from otelprof._verdict.evidence import grouped
from otelprof._verdict.finding import count, duration

# How many children are shown at each depth: ranks, their phases, and what ran in those.
_SHOWN = (16, 6, 1)


def step_tree(requests: Iterable[ExportTraceServiceRequest], trace_id: str) -> Tree:
    wanted = bytes.fromhex(trace_id)
    scopes = (scope for request in requests for scope in scopes_of(request))
    spans = {s.span_id: s for scope in scopes for s in scope.spans if s.trace_id == wanted}
    children = grouped(
        spans.values(), lambda span: span.parent_span_id if span.parent_span_id in spans else b""
    )

    def grow(branch: Tree, parent: bytes, depth: int) -> None:
        inside = children.get(parent, []) if depth < len(_SHOWN) else []
        most = _SHOWN[min(max(depth, 0), len(_SHOWN) - 1)]
        longest = sorted(inside, key=_length_ns, reverse=True)[:most]
        for span in sorted(longest, key=_order):
            grow(
                branch.add(_label(span, len(inside) - 1 if most == 1 else 0)),
                span.span_id,
                depth + 1,
            )
        if len(inside) > most > 1:
            branch.add(Text(f"and {len(inside) - most:,} more", "dim"))

    tree = Tree(Text(f"Trace {trace_id}: {count(len(spans), 'span')}", "bold"), guide_style="dim")
    grow(tree, b"", -1)
    return tree


def _length_ns(span: Span) -> int:
    return span.end_time_unix_nano - span.start_time_unix_nano


def _order(span: Span) -> tuple[Any, int]:
    return attributes_of(span.attributes).get(names.RANK, 0), span.start_time_unix_nano


def _label(span: Span, unshown: int) -> Text:
    attributes = attributes_of(span.attributes)
    name = span.name
    if attributes.get(names.KIND) == "step":
        name += f" {attributes.get(names.STEP)}"
    shapes = " ".join(shape for shape in attributes.get(names.INPUT_SHAPES, ()) if shape != "[]")
    label = plain(name) + Text(f"  {duration(_length_ns(span))}", "cyan")
    if shapes:
        label += plain(f"  {shapes}", "dim")
    if unshown:
        label += Text(f"  and {unshown:,} more", "dim")
    label.no_wrap, label.overflow = True, "ellipsis"
    return label
