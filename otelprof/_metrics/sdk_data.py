"""Totals as the SDK's data classes, which its OTLP encoder and its console format take."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from opentelemetry.sdk.metrics import Exemplar, export
from opentelemetry.sdk.metrics.export import AggregationTemporality
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from otelprof._core.model import Attributes
from otelprof._core.version import __version__
from otelprof._metrics.definitions import COMMON_ATTRIBUTES, REFERENCE, Metric
from otelprof._metrics.meters import Collection
from otelprof._spool.metric_totals import Labels, Series

_DELTA_KINDS = {"delta": ("histogram", "counter"), "lowmemory": ("histogram",)}


def metrics_data(resource: Attributes, collection: Collection) -> export.MetricsData:
    described = {key: _encodable(value) for key, value in resource}
    common = {key: described[key] for key in COMMON_ATTRIBUTES if key in described}
    totals = collection.totals
    labels: defaultdict[str, list[Labels]] = defaultdict(list)
    for name, values in (*totals.counters, *totals.gauges, *totals.histograms):
        labels[name].append(values)
    metrics = [
        export.Metric(metric.name, metric.meaning, metric.unit, data)
        for metric in REFERENCE
        if (data := _data(metric, labels[metric.name], common, collection)).data_points
    ]
    scope = export.ScopeMetrics(InstrumentationScope("otelprof", __version__), metrics, "")
    return export.MetricsData([export.ResourceMetrics(Resource(described), [scope], "")])


def _data(
    metric: Metric, labels: list[Labels], common: Mapping[str, Any], collection: Collection
) -> export.Gauge | export.Sum | export.Histogram:
    totals = collection.totals
    delta = metric.kind in _DELTA_KINDS.get(totals.temporality, ())
    temporality = AggregationTemporality.DELTA if delta else AggregationTemporality.CUMULATIVE
    earlier = collection.accepted if delta else None
    times = earlier.time_ns if earlier else totals.start_ns, totals.time_ns
    attributes: dict[Series, dict[str, Any]] = {
        (metric.name, values): {**common, **dict(zip(metric.attributes, values, strict=True))}
        for values in labels
    }

    if metric.kind != "histogram":
        now = totals.gauges if metric.kind == "gauge" else totals.counters
        before = earlier.counters if earlier else {}
        numbers = [
            export.NumberDataPoint(pairs, *times, max(now[series] - before[series], 0))
            if series in before
            else export.NumberDataPoint(pairs, *times, now[series])
            for series, pairs in attributes.items()
        ]
        if metric.kind == "gauge":
            return export.Gauge(numbers)
        return export.Sum(numbers, temporality, is_monotonic=True)

    points = []
    for series, pairs in attributes.items():
        values = totals.histograms[series]
        if earlier and series in earlier.histograms:
            values = values.since(earlier.histograms[series])
            recent = collection.recent.histograms.get(series)
            # After a restart, the extremes of the interval are not known.
            if recent and recent.bucket_counts == values.bucket_counts:
                values = recent
        exemplars = [
            Exemplar({}, *sample) for sample in collection.recent.exemplars.get(series, {}).values()
        ]
        if count := sum(values.bucket_counts):
            buckets = values.bucket_counts, metric.buckets
            extremes: tuple[Any, Any] = values.min, values.max
            points.append(
                export.HistogramDataPoint(
                    pairs, *times, count, values.sum, *buckets, *extremes, exemplars
                )
            )
    return export.Histogram(points, temporality)


def _encodable(value: Any) -> Any:
    """protobuf refuses a lone surrogate, which any variable or host name may hold."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else value
