"""What a backend would make of the metrics that a receiver has accepted."""

import itertools


def counted_steps(receiver, name="otelprof.steps", attempt=0):
    """The total of a counter, or a histogram's count. It fails if one falls or deltas overlap."""
    points = {}
    for message in list(receiver.metric_requests):
        for group in message.resource_metrics:
            resource = {pair.key: pair.value for pair in group.resource.attributes}
            for metric in group.scope_metrics[0].metrics:
                if metric.name == name and resource["otelprof.run.attempt"].int_value == attempt:
                    data = getattr(metric, metric.WhichOneof("data"))
                    (point,) = data.data_points
                    value = point.count if metric.HasField("histogram") else point.as_int
                    times = point.start_time_unix_nano, point.time_unix_nano
                    # A request whose answer was lost may repeat, but only unchanged.
                    assert points.setdefault(times, value) == value
                    delta = data.aggregation_temporality == 1
    if not points:
        return 0
    times, values = list(points), list(points.values())
    if delta:
        assert all(one[1] <= other[0] for one, other in itertools.pairwise(times))
        return sum(values)
    assert values == sorted(values) and len({start for start, _ in times}) == 1
    return values[-1]
