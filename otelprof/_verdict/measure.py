"""From a step's spans to the numbers that the verdict works on."""

from collections.abc import Mapping, Sequence
from math import prod

from otelprof._core import attributes as names
from otelprof._core.model import Slice, Step, Value
from otelprof._core.step_record import BETWEEN, OTHER, Stall, StepRecord
from otelprof._verdict.costs import add_costs, shapes_of
from otelprof._verdict.phase_names import phase_named
from otelprof._verdict.phases import DEVICE_KINDS, derive_parts, phase_of
from otelprof._verdict.run import Run

DEVICE_TOTALS = {
    "kernel_count": names.KERNEL_COUNT,
    "kernel_ns": names.KERNEL_DURATION,
    "busy_ns": names.DEVICE_BUSY,
    "idle_ns": names.DEVICE_IDLE,
    "compute_ns": names.DEVICE_COMPUTE,
    "communication_ns": names.DEVICE_COMMUNICATION,
    "exposed_ns": names.DEVICE_EXPOSED,
}
_RECORDED_KINDS = ("op", "launch", *DEVICE_KINDS)


def _whole(attributes: Mapping[str, Value], key: str) -> int:
    value = attributes.get(key)
    return value if isinstance(value, int) and value > 0 else 0


def _attributes(piece: Slice) -> dict[str, Value]:
    return dict(piece.site.attributes + (piece.detail.attributes if piece.detail else ()))


class RankMeter:
    """Adds one rank's steps to a run. They must come in the order that they began."""

    def __init__(self, run: Run, rank: int) -> None:
        self._run = run
        self._rank = rank
        self._stalls: dict[int | None, Stall] = {}
        self._last: tuple[int, int] | None = None
        self._host_end_ns = self._work_end_ns = 0

    def add(
        self,
        step: Step,
        slices: Sequence[Slice],
        *,
        numbered: bool = True,
        device: dict[str, int] | None = None,
        trace_id: str | None = None,
    ) -> StepRecord | None:
        """The step as measured, or None if it was only news of a stall."""
        stated = dict(step.detail.attributes) if step.detail else {}
        reason = str(stated.get(names.REASON, "")) or None
        number = step.number if numbered else None
        if stall := next((piece for piece in slices if piece.site.kind == "stall"), None):
            self._add_stall(number, stall, slices, trace_id)
        if reason in ("recovered", "died") and number in self._stalls:
            known = self._stalls[number]
            known.outcome = reason
            if stall is None and reason == "recovered":
                known.waited_ns = max(known.waited_ns, step.end_ns - step.start_ns)
        if stall and reason != "died":
            return None

        slices = [piece for piece in slices if piece.site.kind != "stall"]
        error = step.detail.error if step.detail else None
        measured = StepRecord(
            rank=self._rank,
            number=number,
            lap=step.lap,
            start_ns=step.start_ns,
            duration_ns=_length(step, stated),
            phases_ns=self._parts(step, slices, stated),
            input_size=_whole(stated, names.BATCH_ELEMENTS)
            or _whole(stated, names.TOKENS)
            or _input_size(slices),
            compilations=_whole(stated, names.COMPILATIONS)
            or sum(piece.site.kind == "compile" for piece in slices),
            paused_ns=_whole(stated, names.PAUSED),
            profiled=any(piece.site.kind in _RECORDED_KINDS for piece in slices),
            reason=reason,
            baseline_ns=_whole(stated, names.BASELINE),
            error=error,
            ended_in=_ended_in(slices) if error or reason in ("failed", "died") else None,
            device=device
            or {name: _whole(stated, key) for name, key in DEVICE_TOTALS.items() if key in stated},
            trace_id=trace_id,
        )
        if not measured.compilations and measured.phases_ns.get("compile"):
            measured.compilations = 1
        measured.disturbed = names.WINDOW_CUT_SHORT in stated
        if names.KERNELS_UNTRACED in stated:
            self._run.kernels_untraced = str(stated[names.KERNELS_UNTRACED])
        self._run.steps.append(measured)
        add_costs(self._run.costs, slices)
        return measured

    def _parts(self, step: Step, slices: list[Slice], stated: dict[str, Value]) -> dict[str, int]:
        follows = self._last == (step.lap, step.number - 1)
        lag_ns = self._work_end_ns - self._host_end_ns if follows else 0
        gap_ns = step.start_ns - self._work_end_ns - _whole(stated, names.PAUSED) if follows else 0
        if timed := _stated_phases(stated):
            parts = _with_ranges(timed, _length(step, stated), step, slices)
            self._work_end_ns = step.end_ns
        else:
            begin_ns = max(step.start_ns, self._work_end_ns) if lag_ns else step.start_ns
            parts, self._work_end_ns = derive_parts(step, slices, begin_ns)
        # A loop that marks only part of each turn as its step may load data in between.
        if gap_ns > (step.end_ns - step.start_ns) / 100:
            parts[BETWEEN] = gap_ns
        self._last, self._host_end_ns = (step.lap, step.number), step.end_ns
        return parts

    def _add_stall(
        self, number: int | None, span: Slice, slices: Sequence[Slice], trace_id: str | None
    ) -> None:
        waited_ns = span.end_ns - span.start_ns
        if known := self._stalls.get(number):
            known.waited_ns = max(known.waited_ns, waited_ns)
            return
        stated = _attributes(span)
        ranges = stated.get(names.STALL_RANGES, ())
        lines = (
            tuple(map(str, ranges)) if isinstance(ranges, tuple) else tuple(str(ranges).split("\n"))
        )
        last = str(stated.get(names.STALL_COLLECTIVE, "")) or None
        phase = _ended_in(slices) or _innermost_phase(lines, last)
        entered = stated.get(names.STALL_COLLECTIVES)
        self._stalls[number] = Stall(
            rank=self._rank,
            step=number,
            waited_ns=waited_ns,
            open_ranges=lines,
            last_collective=last,
            collectives=entered if isinstance(entered, int) else None,
            phase=phase,
            stacks=str(stated.get(names.CODE_STACK, "")),
            trace_id=trace_id,
        )
        self._run.stalls.append(self._stalls[number])


def _length(step: Step, stated: Mapping[str, Value]) -> int:
    return _whole(stated, names.STEP_DEVICE_DURATION) or step.end_ns - step.start_ns


def _stated_phases(stated: Mapping[str, Value]) -> dict[str, int]:
    """What the job timed itself: on the device's clock where that is known."""
    timed = {}
    for phase in names.PHASES:
        for template in (names.PHASE_DEVICE_DURATION, names.PHASE_DURATION):
            if (key := template.format(phase)) in stated:
                timed[phase] = _whole(stated, key)
                break
    return timed


def _with_ranges(
    timed: dict[str, int], length_ns: int, step: Step, slices: Sequence[Slice]
) -> dict[str, int]:
    """The user's ranges account for what they can of the time that no timed phase took."""
    ranges = [piece for piece in slices if piece.site.kind in ("range", "gc", "compile")]
    derived, _ = derive_parts(step, ranges, step.start_ns)
    extra = {part: ns - timed.get(part, 0) for part, ns in derived.items() if part != OTHER}
    extra = {part: ns for part, ns in extra.items() if ns > 0}
    rest_ns = max(0, length_ns - sum(timed.values()))
    scale = min(1.0, rest_ns / max(1, sum(extra.values())))
    parts = dict.fromkeys(derived, 0) | timed
    for part, ns in extra.items():
        parts[part] += int(ns * scale)
    parts[OTHER] = rest_ns - sum(int(ns * scale) for ns in extra.values())
    return parts


def _input_size(slices: Sequence[Slice]) -> int:
    """Elements given to the user's ranges, else to operators, weights and all."""
    for kind in ("range", "op"):
        sizes: dict[object, int] = {}
        total = 0
        for piece in slices:
            if piece.site.kind == kind:
                key = id(piece.detail), piece.site
                if key not in sizes:
                    sizes[key] = max(map(_elements, shapes_of(piece)), default=0)
                total += sizes[key]
        if total:
            return total
    return 0


def _elements(shape: str) -> int:
    lengths = shape.strip("[]").split(",")
    plain = len(lengths) <= 16 and all(n.isdecimal() and len(n) < 13 for n in lengths)
    return prod(map(int, lengths)) if plain else 0


def _ended_in(slices: Sequence[Slice]) -> str | None:
    """The phase, else the name, of the innermost range that raised or was left open."""
    cut = [
        piece
        for piece in slices
        if piece.site.kind != "stall"
        and ((piece.detail and piece.detail.error) or _attributes(piece).get(names.UNFINISHED))
    ]
    cut.sort(key=lambda piece: -piece.start_ns)
    phases = (phase for piece in cut if (phase := phase_of(piece.site)))
    return next(phases, cut[0].site.name if cut else None)


def _innermost_phase(open_ranges: Sequence[str], last_collective: str | None) -> str | None:
    """From lines such as `MainThread: backward > allreduce`."""
    for line in open_ranges:
        chain = (line.partition(": ")[2] or line).split(" > ")
        if chain[-1] == last_collective:
            return "collective"
        if phase := next(filter(None, map(phase_named, reversed(chain))), None):
            return phase
    return None
