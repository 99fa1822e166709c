"""What the page draws, within a size that a browser opens at once."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from otelprof._core.step_record import StepKey, StepRecord
from otelprof._report.document import JudgedRun, RunReport
from otelprof._report.excerpts import FIELDS, MOST_IN_A_STEP, Excerpts, SpanStyle
from otelprof._verdict.breakdown import main_parts, times_by
from otelprof._verdict.compare import standings, waiting_parts
from otelprof._verdict.evidence import grouped, peer_groups
from otelprof._verdict.finding import Finding

_MOST_CELLS = 120_000
_MOST_SPANS = 200_000
# A timeline with fewer spans than this would say no more than the step's breakdown does.
_FEWEST_SPANS = 24


class Column(Struct, array_like=True):
    step: int | None
    lap: int
    # Why the step is no evidence, or empty.
    excluded: str


class Cell(Struct, array_like=True):
    """Times are in microseconds."""

    rank: int
    column: int
    # Own time over that of the rank's peers. None where it has no peers.
    excess: int | None
    parts: list[int]
    trouble: str
    # Style, start and duration of each span, and how many spans the step has in all.
    spans: list[float]
    total_spans: int


class RunPage(Struct):
    report: RunReport
    findings: list[Finding]
    ranks: list[tuple[int, str | None, str | None]]
    parts: list[str]
    columns: list[Column]
    columns_left_out: int
    cells: list[Cell]
    styles: list[SpanStyle]


def run_page(judged: JudgedRun, excerpts: Excerpts, runs: int) -> RunPage:
    """The page's limits are shared by its `runs`."""
    run, verdict = judged.run, judged.verdict
    by_step = grouped(sorted(run.steps, key=lambda step: step.key), lambda step: step.key)
    keys = _shown_steps(by_step, verdict.findings, _MOST_CELLS // runs)
    steps = [step for key in keys for step in by_step[key]]
    # Start-up may be the only time that a phase such as compilation occurs.
    parts = main_parts(steps)
    excess: dict[int, int] = {}
    for sets in peer_groups(run, steps):
        waits = waiting_parts(
            [ranks for ranks in sets if ranks[0].key not in verdict.evidence.excluded] or sets
        )
        for ranks in sets:
            excess |= {id(s.step): round(s.excess_ns / 1000) for s in standings(ranks, waits)}

    styles = list(excerpts.styles)
    used: dict[int, int] = {}
    allowance = dict(_allowances(steps, verdict.findings, excerpts, _MOST_SPANS // runs))
    columns = {key: at for at, key in enumerate(keys)}
    cells = []
    for step in steps:
        excerpt = excerpts.of(step)
        kept = excerpt.spans[: allowance.get(id(step), 0) * FIELDS] if excerpt else ()
        spans: list[float] = []
        for style, start_ns, length_ns in zip(*[iter(kept)] * FIELDS, strict=True):
            spans += (
                used.setdefault(style, len(used)),
                _microseconds(start_ns),
                _microseconds(length_ns),
            )
        cells.append(
            Cell(
                step.rank,
                columns[step.key],
                excess.get(id(step)),
                [round(ns / 1000) for ns in times_by(step, parts)],
                _trouble(step),
                spans,
                excerpt.total if excerpt else 0,
            )
        )
    return RunPage(
        judged.report,
        verdict.findings,
        [(rank, run.hosts.get(rank), run.roles.get(rank)) for rank in run.ranks()],
        parts,
        [
            Column(by_step[key][0].number, key[0], verdict.evidence.excluded.get(key, ""))
            for key in keys
        ],
        len(by_step) - len(keys),
        cells,
        [styles[style] for style in used],
    )


def _microseconds(ns: int) -> float:
    return round(ns / 1000, 2)


def _trouble(step: StepRecord) -> str:
    if step.reason in ("failed", "died", "non_finite", "recovered"):
        return step.reason
    return "failed" if step.error else ""


def _shown_steps(
    by_step: dict[StepKey, list[StepRecord]], findings: Sequence[Finding], most_cells: int
) -> list[StepKey]:
    """All steps if they fit, else those that findings point at and an even sample of the rest."""
    keys = list(by_step)
    cells = sum(map(len, by_step.values()))
    if cells <= most_cells:
        return keys
    room = max(2, most_cells * len(keys) // cells)
    named = {finding.step for finding in findings}
    shown = set([key for key in keys if key[1] in named][: room // 2])
    shown.update(keys[:: -(-len(keys) // (room - len(shown)))])
    return sorted(shown)


def _allowances(
    steps: Sequence[StepRecord], findings: Sequence[Finding], excerpts: Excerpts, most: int
) -> Iterator[tuple[int, int]]:
    """How many spans each step may keep. Up to half go to the steps that the page opens on."""

    def size(step: StepRecord) -> int:
        return len(excerpt.spans) // FIELDS if (excerpt := excerpts.of(step)) else 0

    suspects = {(finding.step, rank) for finding in findings for rank in finding.ranks[:4]}
    named = {finding.step for finding in findings}
    ordered = sorted(
        steps, key=lambda s: ((s.number, s.rank) not in suspects, s.number not in named, s.rank)
    )
    whole, left = 0, most
    while whole < len(ordered) and left - min(size(ordered[whole]), MOST_IN_A_STEP) >= most // 2:
        left -= size(ordered[whole])
        yield id(ordered[whole]), size(ordered[whole])
        whole += 1
    for at, step in enumerate(ordered[whole:], whole):
        allowed = min(size(step), left, max(_FEWEST_SPANS, left // (len(ordered) - at)))
        left -= allowed
        yield id(step), allowed
