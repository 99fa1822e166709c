"""Feeds a spool's metrics."""

import threading
from collections.abc import Sequence

from otelprof._analyse.summary import StepSummary
from otelprof._analyse.totals import DeviceTotals
from otelprof._identity import resource_of
from otelprof._journal.lots import Lot, key_of
from otelprof._journal.state import Period, State
from otelprof._ship.job_metrics import JobMetrics
from otelprof._ship.metrics import MetricsHub
from otelprof._shipper.placing import place
from otelprof._spool.books import Books
from otelprof._spool.documents import Manifest
from otelprof._spool.records import Memory

_MAX_EARLY_DEVICES = 64


class Measurements:
    """They start with the first step, window or hang, when the rank knows who it is."""

    def __init__(
        self, hub: MetricsHub | None, manifest: Manifest, state: State, exemplars: bool
    ) -> None:
        self._hub, self._manifest, self._state, self._exemplars = hub, manifest, state, exemplars
        self._job: JobMetrics | None = None
        self._memory: dict[str, Memory] = {}

    def step(self, period: Period, summary: StepSummary) -> None:
        if (job := self._started()) is None:
            return
        exemplar = None
        if period.ships and self._exemplars:
            placement = place(Lot(key_of(period), []), self._manifest, self._state.identified)
            trace_id = placement.trace_id(summary.number, period.lap)
            exemplar = trace_id, placement.rank_span_id(trace_id)
        job.record_step(summary, exemplar)

    def window(self, totals: Sequence[DeviceTotals]) -> None:
        if (job := self._started()) is not None:
            job.record_window(totals)

    def memory(self, memory: Memory) -> None:
        if self._job is not None:
            self._job.record_memory(memory.device, memory.allocated, memory.reserved, memory.peak)
        elif len(self._memory) < _MAX_EARLY_DEVICES:
            self._memory[memory.device] = memory

    def health(self, books: Books, spool_bytes: int) -> None:
        stalled = self._state.stalled_at_ns is not None
        if (job := self._started() if stalled else self._job) is not None:
            job.record_health(books, spool_bytes, self._state.paused_ns / 1e9, stalled)

    def close(self) -> threading.Event | None:
        """Set once the last export is over."""
        self._hub = None
        return None if self._job is None else self._job.close()

    def _started(self) -> JobMetrics | None:
        if self._job is None and self._hub is not None:
            identity = self._state.identified.identity
            self._job = self._hub.job(identity, resource_of(identity, self._manifest.resource))
            while self._memory:
                self.memory(self._memory.popitem()[1])
        return self._job
