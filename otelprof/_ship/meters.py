"""One rank's instruments in the OpenTelemetry SDK."""

import os
import threading
from collections.abc import Callable
from typing import Any

from opentelemetry.context import Context
from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.sdk import metrics as sdk
from opentelemetry.sdk.metrics.export import (
    AggregationTemporality,
    InMemoryMetricReader,
    MetricsData,
)
from opentelemetry.sdk.metrics.view import ExplicitBucketHistogramAggregation, View
from opentelemetry.sdk.resources import Resource
from opentelemetry.trace import (
    INVALID_SPAN,
    NonRecordingSpan,
    SpanContext,
    TraceFlags,
    set_span_in_context,
)

from otelprof._model import Attributes
from otelprof._ship.metric_names import COMMON_ATTRIBUTES, REFERENCE, Metric
from otelprof._version import __version__

Labels = tuple[str | bool, ...]

# The SDK takes an empty context for none, and then uses the current span.
_NO_SPAN = set_span_in_context(INVALID_SPAN, Context())
_DELTA_KINDS: dict[str, tuple[type, ...]] = {
    "delta": (sdk.Histogram, sdk.ObservableCounter),
    "lowmemory": (sdk.Histogram,),
}


class Meters:
    """Counters and gauges are plain numbers that the SDK reads when it collects.

    A call to an SDK instrument costs as much as a hundred additions, so only histograms make one.
    """

    def __init__(self, resource: Attributes) -> None:
        described = {key: _encodable(value) for key, value in resource}
        self._common = {key: described[key] for key in COMMON_ATTRIBUTES if key in described}
        self._values: dict[str, dict[Labels, float]] = {metric.name: {} for metric in REFERENCE}
        self._collected: dict[str, dict[Labels, float]] = {}
        # Held while a step is added, so that no export has half of it and skews a ratio.
        self.lock = threading.Lock()

        delta = _DELTA_KINDS.get(_variable("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE"), ())
        self._reader = InMemoryMetricReader(dict.fromkeys(delta, AggregationTemporality.DELTA))
        no_exemplars = _variable("OTEL_METRICS_EXEMPLAR_FILTER") == "always_off"
        self._provider = sdk.MeterProvider(
            metric_readers=[self._reader],
            resource=Resource(described),
            exemplar_filter=(
                sdk.AlwaysOffExemplarFilter() if no_exemplars else sdk.TraceBasedExemplarFilter()
            ),
            shutdown_on_exit=False,
            views=[
                View(
                    instrument_name=metric.name,
                    aggregation=ExplicitBucketHistogramAggregation(metric.buckets),
                )
                for metric in REFERENCE
                if metric.buckets
            ],
        )
        meter = self._provider.get_meter("otelprof", __version__)
        self._histograms = {}
        for metric in REFERENCE:
            name, unit, meaning = metric.name, metric.unit, metric.meaning
            if metric.kind == "histogram":
                self._histograms[name] = meter.create_histogram(name, unit, meaning)
            elif metric.kind == "counter":
                meter.create_observable_counter(name, [self._observer(metric)], unit, meaning)
            else:
                meter.create_observable_gauge(name, [self._observer(metric)], unit, meaning)

    def add(self, metric: Metric, amount: float, *labels: str | bool) -> None:
        values = self._values[metric.name]
        values[labels] = values.get(labels, 0) + amount

    def set(self, metric: Metric, value: float, *labels: str | bool) -> None:
        self._values[metric.name][labels] = value

    @staticmethod
    def exemplar_context(exemplar: tuple[bytes, bytes] | None) -> Context:
        if exemplar is None:
            return _NO_SPAN
        trace_id, span_id = (int.from_bytes(part, "big") for part in exemplar)
        span = SpanContext(trace_id, span_id, False, TraceFlags(TraceFlags.SAMPLED))
        return set_span_in_context(NonRecordingSpan(span), _NO_SPAN)

    def observe(self, metric: Metric, value: float, context: Context, *labels: str) -> None:
        self._histograms[metric.name].record(value, self._attributes(metric, labels), context)

    def collect(self) -> MetricsData | None:
        with self.lock:
            self._collected = {name: dict(values) for name, values in self._values.items()}
        data: MetricsData | None = self._reader.get_metrics_data()
        return data

    def _attributes(self, metric: Metric, labels: Labels) -> dict[str, Any]:
        return {**self._common, **dict(zip(metric.attributes, labels, strict=True))}

    def _observer(self, metric: Metric) -> Callable[[CallbackOptions], list[Observation]]:
        return lambda _: [
            Observation(value, self._attributes(metric, labels), _NO_SPAN)
            for labels, value in self._collected[metric.name].items()
        ]


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _encodable(value: Any) -> Any:
    """protobuf refuses a lone surrogate, which any variable or host name may hold."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else value
