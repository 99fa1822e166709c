"""Send saved profiles and left-over spools, and keep the account of what became of them."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Protocol

from msgspec import Struct, field

from otelprof._core.errors import InputError
from otelprof._core.request import Request
from otelprof._core.settings import Settings
from otelprof._metrics.export import MetricsExporter
from otelprof._otlp.delivery import Patience
from otelprof._otlp.exporter import Exporter
from otelprof._record.context import surrounding_spans
from otelprof._ship.profiles.conversion import Tally
from otelprof._ship.profiles.converter_pool import ConverterPool, default_jobs
from otelprof._spool.counts import SpanCounts
from otelprof._traces.placement import Placement
from otelprof._traces.runs import Outline
from otelprof._traces.sharing import place_profiles


class Observer(Protocol):
    def say(self, message: str) -> None: ...
    def begin(self, stage: str, total: int | None, unit: str) -> None: ...
    def advance(self, amount: int) -> None: ...


class Trace(Struct):
    """A trace as a whole. `first` is what its first rank put in."""

    first: Tally
    ranks: int = 0
    spans: int = 0
    folded: int = 0


class Account(Struct):
    counts: SpanCounts = field(default_factory=SpanCounts)
    traces: dict[bytes, Trace] = {}
    # The files of each (run id, attempt).
    sources: dict[tuple[str, int], dict[Path, None]] = {}
    # The (step, trace id) pairs sent from each spool.
    spool_traces: dict[Path, list[tuple[int | None, bytes]]] = {}
    # Spools that stay because they hold spans that were rejected.
    kept_spools: list[Path] = []
    bad_inputs: int = 0
    # Inputs that were not tried, because the receiver had been given up.
    untried: int = 0
    # Why spans were refused or are unsent, and how many.
    refusals: Counter[str] = field(default_factory=Counter)
    failure: str | None = None
    over_budget: bool = False


class Sending:
    """Once the receiver has been given up, nothing more is tried."""

    def __init__(
        self, settings: Settings, exporter: Exporter, patience: Patience, observer: Observer
    ) -> None:
        self.account = Account()
        self._settings = settings
        self._exporter = exporter
        self._patience = patience
        self._observer = observer
        self._warnings: set[str] = set()

    def refuse(self, error: InputError | str) -> None:
        self.account.bad_inputs += 1
        self._observer.say(str(error))

    def files(
        self,
        paths: Sequence[Path],
        *,
        step_range: str | None,
        shift_to_ns: int | None,
        jobs: int | None,
    ) -> None:
        size = min(jobs or default_jobs(paths), len(paths))
        with closing(ConverterPool(size, step_range, self._settings.record_values)) as pool:
            surveyed = self._survey(pool, paths)
            outlines = [item for items in surveyed.values() for item in items]
            placements = iter(
                place_profiles(
                    outlines,
                    self._settings,
                    step_range=step_range,
                    shift_to_ns=shift_to_ns,
                    links=surrounding_spans(),
                )
            )
            self._observer.begin("Sending", sum(o.slices + len(o.steps) for o in outlines), "spans")
            seated = {path: [next(placements) for _ in items] for path, items in surveyed.items()}
            for path, places in seated.items():
                who = places[0].identity
                self.account.sources.setdefault((who.run_id, who.attempt), {})[path] = None
            self._convert(pool, seated)

    def spool(self, path: Path, hub: MetricsExporter | None) -> None:
        from otelprof._ship.drain import send_spool

        if self._patience.exhausted:
            self.account.untried += 1
            return
        self._observer.begin("Sending a spool", None, "spans")
        try:
            result = send_spool(path, self._exporter, hub, self._patience, self._progress)
        except InputError as error:
            self.refuse(error)
            return
        counts, added = self.account.counts, result.counts
        for column in SpanCounts.__struct_fields__:
            setattr(counts, column, getattr(counts, column) + getattr(added, column))
        self.account.spool_traces[path] = result.traces
        self.account.failure = result.failure or self.account.failure
        if added.rejected:
            self.account.refusals[result.refusal or "no reason was given"] += added.rejected
        if not (result.removed or result.failure):
            self.account.kept_spools.append(path)

    def _survey(self, pool: ConverterPool, paths: Sequence[Path]) -> dict[Path, list[Outline]]:
        self._observer.begin("Reading", len(paths), "files")
        surveyed: dict[Path, list[Outline]] = {}
        by_content: dict[str, Path] = {}
        for path, survey in pool.survey(paths):
            self._observer.advance(1)
            if isinstance(survey, InputError):
                self.refuse(survey)
            elif (original := by_content.setdefault(survey.outlines[0].digest, path)) != path:
                self._observer.say(f"{path}: skipped, because it is a copy of {original}")
            else:
                surveyed[path] = survey.outlines
                self.account.counts.recorded += survey.dropped
                self.account.counts.dropped += survey.dropped
                for problem in survey.problems:
                    self._observer.say(f"{path}: {problem}")
        return surveyed

    def _convert(self, pool: ConverterPool, seated: dict[Path, list[Placement]]) -> None:
        left = len(seated)
        for _, item in pool.convert(seated):
            if isinstance(item, Request):
                if not self._patience.exhausted:
                    self._deliver(item)
            elif isinstance(item, Tally):
                self._count(item)
            else:
                left -= 1
                if item is not None:
                    self.refuse(item)
                if self._patience.exhausted:
                    self.account.untried += left
                    return

    def _count(self, tally: Tally) -> None:
        account = self.account
        trace = account.traces.setdefault(tally.trace_id, Trace(tally))
        trace.ranks += 1
        trace.spans += tally.spans
        trace.folded += tally.folded
        account.counts.recorded += tally.spans + tally.folded
        account.counts.folded += tally.folded
        account.over_budget |= tally.over_budget
        self._observer.advance(tally.folded)

    def _deliver(self, request: Request) -> None:
        receipt = self._exporter.deliver(request, self._patience)
        self.account.counts.sent += receipt.sent
        self.account.counts.rejected += receipt.rejected
        self._progress(receipt.sent + receipt.rejected)
        if receipt.unsent:
            self.account.failure = receipt.problem
        elif receipt.rejected:
            self.account.refusals[receipt.problem or "no reason was given"] += receipt.rejected
        elif receipt.problem and receipt.problem not in self._warnings and len(self._warnings) < 5:
            self._warnings.add(receipt.problem)
            self._observer.say(receipt.problem)

    def _progress(self, spans: int) -> None:
        self._patience.progressed()
        self._observer.advance(spans)
