"""Giving each instant of a step to one part, from its ranges, operators and kernels."""

import heapq
import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from enum import IntEnum

from otelprof._core import attributes as names
from otelprof._core.model import Lane, Site, Slice, Step
from otelprof._core.step_record import OPERATORS, OTHER
from otelprof._verdict.phase_names import phase_named

DEVICE_KINDS = ("kernel", "memcpy", "memset")
# Until 2021 torch showed only the graph's nodes, such as `AddmmBackward0`.
_AUTOGRAD = re.compile(r"autograd::engine::evaluate_function|torch::autograd::|\w+Backward\d?\Z")


class _Claim(IntEnum):
    """Where claims on an instant overlap the strongest wins, and of equals the innermost."""

    OPERATOR = 0
    RANGE = 1
    BEFORE_BACKWARD = 2
    PHASE = 3
    WAIT = 4
    INTERRUPTION = 5
    DEVICE_WAIT = 6
    DEVICE_WORK = 7


_Claimed = tuple[int, int, int, str]
_Stretch = tuple[int, int, str]


def thread_of(lane: Lane) -> object:
    return dict(lane.attributes).get(names.THREAD_ID)


def is_collective(site: Site) -> bool:
    return any(key == names.COLLECTIVE_NAME for key, _ in site.attributes)


def phase_of(site: Site) -> str | None:
    """The phase that a span states, or that its kind or name implies."""
    if (stated := dict(site.attributes).get(names.PHASE)) in names.PHASES:
        return str(stated)
    if site.kind in ("gc", "compile"):
        return site.kind
    if is_collective(site):
        return "collective"
    if site.kind == "op" and _AUTOGRAD.match(site.name):
        return "backward"
    # Older profiles file annotations, such as the optimizer's, under operators.
    if site.kind == "range" or (site.kind == "op" and "#" in site.name):
        return phase_named(site.name)
    return None


def derive_parts(step: Step, slices: Sequence[Slice], begin_ns: int) -> tuple[dict[str, int], int]:
    """Time by part, in order of first appearance, and when the step's work ended.

    A device that lags its host finishes a step late and so begins the next late, at `begin_ns`.
    While it computes, time goes to the phase that launched the kernel; while it is idle, to what
    the host is doing.
    """
    phases = {site: phase_of(site) for site in {piece.site for piece in slices}}
    on_device = [piece for piece in slices if piece.site.kind in DEVICE_KINDS]
    stretches = _resolve(_host_claims(step, slices, phases))
    end_ns = step.end_ns
    if on_device:
        end_ns = max(end_ns, max(piece.end_ns for piece in on_device))
        launches = {piece.flow: piece.start_ns for piece in slices if piece.flow}
        claims = _device_claims(on_device, launches, stretches, phases)
        stretches = _resolve(claims + [(start, end, 0, part) for start, end, part in stretches])
    parts: dict[str, int] = {}
    for start, end, part in stretches:
        if (length := min(end, end_ns) - max(start, begin_ns)) > 0:
            parts[part] = parts.get(part, 0) + length
    rest = max(0, end_ns - begin_ns - sum(parts.values()))
    parts[OTHER] = parts.get(OTHER, 0) + rest
    return parts, end_ns


def _training_lanes(step: Step, slices: Sequence[Slice]) -> set[Lane]:
    """The step's own thread. What another does, such as prefetching, holds nothing up."""
    time_by_lane: dict[Lane, int] = {}
    for piece in slices:
        if piece.site.kind in ("range", "op"):
            lane = piece.site.lane
            time_by_lane[lane] = time_by_lane.get(lane, 0) + piece.end_ns - piece.start_ns
    thread = thread_of(step.lane)
    if thread is not None or not time_by_lane:
        return {step.lane, *(lane for lane in time_by_lane if thread_of(lane) == thread)}
    return {max(time_by_lane, key=time_by_lane.__getitem__)}


def _host_claims(
    step: Step, slices: Sequence[Slice], phases: dict[Site, str | None]
) -> list[_Claimed]:
    training = _training_lanes(step, slices)
    backward_ns = max(
        (piece.start_ns for piece in slices if phases[piece.site] == "backward"), default=0
    )
    claims: list[_Claimed] = []
    # A collective on another thread is a wait only while the training thread does nothing else.
    background: list[_Claimed] = []
    for piece in slices:
        site, start, end = piece.site, piece.start_ns, piece.end_ns
        phase = phases[site]
        if site.kind in DEVICE_KINDS or site.lane.device != "cpu":
            continue
        if phase in ("gc", "compile"):
            claims.append((start, end, _Claim.INTERRUPTION, phase))
        elif phase == "collective":
            (claims if site.lane in training else background).append(
                (start, end, _Claim.WAIT, phase)
            )
        elif phase and (site.lane in training or phase == "backward"):
            claims.append((start, end, _Claim.PHASE, phase))
            if site.kind == "op" or phase == "data":
                background.append((start, end, _Claim.INTERRUPTION, phase))
        elif site.kind == "range" and site.lane in training:
            claims.append((start, end, _Claim.RANGE, site.name))
        elif site.kind == "op":
            if site.lane in training and start < backward_ns:
                claims.append((start, end, _Claim.BEFORE_BACKWARD, "forward"))
            else:
                claims.append((start, end, _Claim.OPERATOR, OPERATORS))
            if site.lane in training:
                background.append((start, end, _Claim.INTERRUPTION, OPERATORS))
    if any(part == "collective" for *_, part in background):
        waits = (stretch for stretch in _resolve(background) if stretch[2] == "collective")
        claims += [(start, end, _Claim.WAIT, part) for start, end, part in waits]
    return claims


def _device_claims(
    on_device: Iterable[Slice],
    launches: dict[int, int],
    host: Sequence[_Stretch],
    phases: dict[Site, str | None],
) -> list[_Claimed]:
    starts = [start for start, _, _ in host]
    claims: list[_Claimed] = []
    for piece in on_device:
        if phases[piece.site] == "collective":
            claims.append((piece.start_ns, piece.end_ns, _Claim.DEVICE_WAIT, "collective"))
            continue
        part = OPERATORS
        if (launched := launches.get(piece.cause)) is not None:
            at = bisect_right(starts, launched) - 1
            if at >= 0 and launched < host[at][1] and host[at][2] != "collective":
                part = host[at][2]
        claims.append((piece.start_ns, piece.end_ns, _Claim.DEVICE_WORK, part))
    return claims


def _resolve(claims: list[_Claimed]) -> list[_Stretch]:
    """Stretches that do not overlap, in order, each with the part that won it."""
    claims.sort()
    stretches: list[_Stretch] = []
    active: list[tuple[int, int, int, str]] = []
    now = 0

    def advance(until: float) -> None:
        nonlocal now
        while active and now < until:
            _, _, end, part = active[0]
            if end <= now:
                heapq.heappop(active)
                continue
            end = end if end < until else int(until)
            if stretches and stretches[-1][1:] == (now, part):
                stretches[-1] = (stretches[-1][0], end, part)
            else:
                stretches.append((now, end, part))
            now = end

    for start, end, strength, part in claims:
        advance(start)
        now = start
        heapq.heappush(active, (-strength, -start, end, part))
    advance(float("inf"))
    return stretches
