"""Adds up one rank's measurements, and knows which of them a receiver has accepted.

The SDK's instruments cannot be stored and taken up by another process, so these are our own.
"""

import contextlib
import threading
import time
from bisect import bisect_left
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from otelprof._metrics.definitions import Metric
from otelprof._spool.metric_totals import Distribution, Exports, Series, Totals
from otelprof._spool.reserved import ReservedFile

_MAX_INTEGER = (1 << 63) - 1


class Exemplar(NamedTuple):
    value: float
    time_ns: int
    span_id: int
    trace_id: int


class Recent(Struct):
    """What totals do not tell about the values since the last export."""

    histograms: dict[Series, Distribution] = {}
    # The latest of each bucket.
    exemplars: dict[Series, dict[int, Exemplar]] = {}


class Collection(Struct):
    totals: Totals
    accepted: Totals | None
    recent: Recent


class Meters:
    """One thread records and publishes. Another collects what was published.

    A shipper publishes at each checkpoint. So whatever its successor reads and counts again has
    never been exported, and no total ever falls.
    """

    def __init__(self, totals: Totals, exports_file: ReservedFile | None = None) -> None:
        self.totals = totals
        # Held while a step is added, so that no export has half of it and skews a ratio.
        self.lock = threading.Lock()
        self.unpublished = True
        self._published = totals.copy()
        self._recent = Recent()
        self._unpublished_values: list[tuple[Metric, Series, float, Exemplar | None]] = []
        self._exports, self._exports_file = Exports(), None
        self._pending_recent = Recent()
        if exports_file is not None and totals.temporality != "cumulative":
            self._exports, self._exports_file = _load(exports_file, totals), exports_file
            exports_file.allocate()

    def add(self, metric: Metric, amount: float, *labels: str | bool) -> None:
        self.raise_to(metric, self.totals.counters.get((metric.name, labels), 0) + amount, *labels)

    def raise_to(self, metric: Metric, total: float, *labels: str | bool) -> None:
        series = metric.name, labels
        if total > self.totals.counters.get(series, -1):
            self.totals.counters[series] = total if total <= _MAX_INTEGER else float(total)
            self.unpublished = True

    def set(self, metric: Metric, value: float, *labels: str | bool) -> None:
        self.totals.gauges[metric.name, labels] = value if value <= _MAX_INTEGER else float(value)

    def observe(
        self, metric: Metric, value: float, span: tuple[bytes, bytes] | None, *labels: str
    ) -> None:
        """`span` is the trace id and span id of an exemplar."""
        series, exemplar = (metric.name, labels), None
        _observe(self.totals.histograms, metric, series, value)
        if span is not None:
            trace_id, span_id = (int.from_bytes(part, "big") for part in span)
            exemplar = Exemplar(value, time.time_ns(), span_id, trace_id)
        self._unpublished_values.append((metric, series, value, exemplar))
        self.unpublished = True

    def publish(self) -> None:
        with self.lock:
            for metric, series, value, exemplar in self._unpublished_values:
                bucket = _observe(self._recent.histograms, metric, series, value)
                if exemplar is not None:
                    self._recent.exemplars.setdefault(series, {})[bucket] = exemplar
            self._unpublished_values.clear()
            self._published, self.unpublished = self.totals.copy(), False

    @property
    def repeats(self) -> bool:
        """The next collection is one whose answer was not known, and newer values must follow."""
        return self._exports.pending is not None

    def collect(self) -> Collection:
        exports, totals = self._exports, self._exports.pending
        if totals is None:
            after_ns = exports.accepted.time_ns if exports.accepted else self.totals.start_ns
            with self.lock:
                time_ns = max(time.time_ns(), after_ns + 1)
                totals = replace(self._published, gauges=dict(self.totals.gauges), time_ns=time_ns)
                self._pending_recent, self._recent = self._recent, Recent()
            # A later cumulative export makes up for a lost one.
            if totals.temporality != "cumulative":
                exports.pending = totals
                self._store()
        return Collection(totals, exports.accepted, self._pending_recent)

    def settle(self, accepted: bool) -> None:
        """The receiver has answered for good. What it refused is part of the next delta."""
        exports = self._exports
        if exports.pending is not None:
            exports.accepted = exports.pending if accepted else exports.accepted
            exports.pending = None
            self._store()

    def stop_storing(self) -> None:
        with self.lock:
            self._exports_file = None

    def _store(self) -> None:
        with self.lock:
            if self._exports_file is not None:
                self._exports_file.write(msgspec.msgpack.encode(self._exports))


def _observe(into: dict[Series, Distribution], metric: Metric, series: Series, value: float) -> int:
    """Returns the value's bucket."""
    if series not in into:
        into[series] = Distribution(bucket_counts=[0] * (len(metric.buckets) + 1))
    bucket = bisect_left(metric.buckets, value)
    into[series].add(bucket, value)
    return bucket


def _load(file: ReservedFile, totals: Totals) -> Exports:
    with contextlib.suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
        exports = msgspec.msgpack.decode(file.read(), type=Exports)
        latest = exports.pending or exports.accepted
        # Totals begin again if their checkpoint was damaged.
        if latest is not None and latest.start_ns == totals.start_ns:
            return exports
    return Exports()
