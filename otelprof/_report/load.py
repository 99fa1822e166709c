"""From profiles, spools and OTLP JSON lines to runs. Only one profile is in memory at a time."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct
from msgspec.structs import asdict, replace

from otelprof._core import attributes as names
from otelprof._core.errors import InputError
from otelprof._core.identity import Identity
from otelprof._core.model import Lane, Slice, Step, Timeline
from otelprof._core.totals import DeviceTotals
from otelprof._read.discover import find_profiles
from otelprof._read.names import clean_text
from otelprof._read.otlp.documents import holds_otlp
from otelprof._read.otlp.lines import OtlpLines, Process
from otelprof._read.profiles import read_profile
from otelprof._report.excerpts import Excerpts
from otelprof._report.launches import group_launches
from otelprof._report.repeats import without_repeated_steps
from otelprof._traces.runs import Outline, group_runs, outline
from otelprof._traces.steps import split_into_steps
from otelprof._verdict.costs import merge_costs
from otelprof._verdict.counters import merge_counted_parts
from otelprof._verdict.evidence import grouped
from otelprof._verdict.measure import RankMeter
from otelprof._verdict.run import Run


class Loaded(Struct):
    runs: list[Run] = []
    # Inputs that could not be read at all.
    errors: list[str] = []
    # What was damaged, repaired or assumed in the others.
    problems: list[str] = []


class _Period(Struct):
    """A step, or the work outside any, from whatever kind of input."""

    step: Step
    numbered: bool
    slices: Sequence[Slice]
    device: dict[str, int] | None = None
    trace_id: str | None = None

    @property
    def is_trouble(self) -> bool:
        detail = self.step.detail
        stated = detail and (detail.error or names.REASON in dict(detail.attributes))
        return bool(stated) or any(piece.site.kind == "stall" for piece in self.slices)


def load_runs(
    paths: Iterable[str | os.PathLike[str]],
    *,
    run_id: str | None = None,
    step_range: str | None = None,
    excerpts: Excerpts | None = None,
    progress: Callable[[list[Path]], Iterable[Path]] = iter,
) -> Loaded:
    """With `run_id`, inputs are taken for one run wherever they can be."""
    found = find_profiles(paths, also=holds_otlp)
    loader = _Loader(run_id, step_range, excerpts)
    loader.loaded.errors += found.errors
    spools = set(found.spools)
    for path in progress(found.files + found.spools):
        with _noting(path, loader.loaded.errors):
            if path in spools:
                loader.add_spool(path)
            elif holds_otlp(path):
                loader.add_lines(path)
            else:
                loader.add_profile(path)
    return loader.finish()


@contextmanager
def _noting(path: Path, errors: list[str]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        errors.append(str(error))
    except MemoryError:
        errors.append(f"{path}: there is not enough memory to read it")
    except Exception as error:  # One bad file never stops a folder.
        errors.append(f"{path}: reading it failed ({error!r:.300})")


class _Loader:
    def __init__(self, run_id: str | None, step_range: str | None, excerpts: Excerpts | None):
        self.loaded = Loaded()
        self._run_id, self._step_range, self._excerpts = run_id, step_range, excerpts
        # Each timeline is measured as a run of its own, until all are known and can be grouped.
        self._profiles: list[tuple[Outline, Run]] = []
        self._originals: dict[tuple[Outline, ...], Path] = {}
        self._lines = OtlpLines()
        self._untimed: list[str] = []

    def add_profile(self, path: Path) -> None:
        timelines = read_profile(path, step_range=self._step_range)
        problems = list(dict.fromkeys(line for item in timelines for line in item.problems))
        timelines = [item for item in timelines if item.steps or item.slices]
        if not timelines:
            self._untimed.append(f"{path}: it holds no timed work to report on")
            return
        outlines = [outline(path, index, item) for index, item in enumerate(timelines)]
        content = tuple(replace(item, path="") for item in outlines)
        if (original := self._originals.setdefault(content, path)) != path:
            self.loaded.problems.append(f"{path}: skipped, because it is a copy of {original}")
            return
        self.loaded.problems += [f"{path}: {line}" for line in problems]
        for item, timeline in zip(outlines, timelines, strict=True):
            self._profiles.append((item, self._measure(_periods_of(timeline), item.origin.host)))

    def add_spool(self, path: Path) -> None:
        from otelprof._otlp.otlp_json import to_json
        from otelprof._ship.drain import read_spool

        if not sum(self._lines.add(to_json(message)) for message in read_spool(path)):
            self._untimed.append(f"{path}: nothing is left in this spool")

    def add_lines(self, path: Path) -> None:
        if not self._lines.read(path):
            self._untimed.append(f"{path}: it holds no spans from otelprof")

    def finish(self) -> Loaded:
        runs = [*self._profile_runs(), *self._shipped_runs()]
        loaded = self.loaded
        loaded.problems += self._lines.problems
        loaded.runs = [run for run in runs if run.steps or run.stalls]
        # Beside traces, metrics and memory profiles are to be expected.
        if not loaded.runs:
            loaded.errors += self._untimed
        for namesakes in grouped(loaded.runs, lambda run: run.name).values():
            for number, run in enumerate(namesakes[1:], 2):
                run.name += f" ({number})"
        return loaded

    def _measure(self, periods: Iterable[_Period], host: str | None) -> Run:
        run = Run(name="", hosts={0: host} if host else {})
        meter = RankMeter(run, 0)
        periods = sorted(periods, key=lambda period: period.step.start_ns)
        # Beside steps, the work outside them is set-up and tear-down.
        has_steps = any(period.numbered for period in periods)
        for period in periods:
            if period.numbered or period.is_trouble or not has_steps:
                measured = meter.add(
                    period.step,
                    period.slices,
                    numbered=period.numbered,
                    device=period.device,
                    trace_id=period.trace_id,
                )
                if measured and self._excerpts:
                    self._excerpts.add(measured, period.slices)
        return run

    def _profile_runs(self) -> Iterator[Run]:
        identities = group_runs([item for item, _ in self._profiles], self._run_id)
        placed = zip(identities, self._profiles, strict=True)
        for members in grouped(placed, lambda pair: (pair[0].run_id, pair[0].attempt)).values():
            name = self._run_id or _name_for([item.path for _, (item, _) in members])
            yield _join(name, [(replace(who, attempt=0), run) for who, (_, run) in members])

    def _shipped_runs(self) -> Iterator[Run]:
        processes = self._lines.processes()
        for process in processes:
            process.steps = without_repeated_steps(process.steps)
        for launch in group_launches(processes, self._run_id is not None):
            members = [(p.identity, self._measure(_periods_shipped(p), p.host)) for p in launch]
            run = _join(self._run_id or launch[0].identity.run_id, members)
            run.folded = sum(shipped.folded for process in launch for shipped in process.steps)
            yield run


def _periods_of(timeline: Timeline) -> Iterator[_Period]:
    for work in split_into_steps(timeline):
        step = work.step or Step(0, work.start_ns, work.end_ns, Lane())
        device = None if work.totals == DeviceTotals() else asdict(work.totals)
        yield _Period(step, work.step is not None, work.slices, device)


def _periods_shipped(process: Process) -> Iterator[_Period]:
    """Spans carry no lap. A stall and the end of its step share a number, but also a trace."""
    lap, last = 0, None
    for shipped in process.steps:
        if shipped.numbered:
            if last and shipped.trace_id != last.trace_id:
                lap += shipped.step.number <= last.step.number
            last = shipped
        step = replace(shipped.step, lap=lap)
        yield _Period(step, shipped.numbered, shipped.slices, trace_id=shipped.trace_id)


def _join(name: str, members: Sequence[tuple[Identity, Run]]) -> Run:
    attempt = members[0][0].attempt
    run = Run(name=f"{name}, attempt {attempt}" if attempt else name, attempt=attempt)
    for who, part in members:
        for step in part.steps:
            step.rank = who.rank
        for stall in part.stalls:
            stall.rank = who.rank
        run.steps += part.steps
        run.stalls += part.stalls
        run.kernels_untraced = run.kernels_untraced or part.kernels_untraced
        run.world_size = run.world_size or who.world_size
        if part.hosts:
            run.hosts[who.rank] = part.hosts[0]
        if who.role:
            run.roles[who.rank] = who.role
        merge_costs(run.costs, part.costs)
    # A rank's windows come one at a time, and some may hold only the work between steps.
    if any(step.number is not None for step in run.steps):
        run.steps = [s for s in run.steps if s.number is not None or s.reason or s.error]
    merge_counted_parts(run)
    return run


def _name_for(paths: Sequence[str]) -> str:
    """The one file, or the folder that holds them all."""
    shared = os.path.commonpath(paths)
    nearby = os.path.relpath(shared)
    name = os.path.basename(shared) if nearby.startswith(os.pardir) or nearby == "." else nearby
    return clean_text(name or shared)
