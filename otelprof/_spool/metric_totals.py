"""A rank's metrics as plain numbers. The checkpoint stores them, so they are part of its format."""

import time

from msgspec import Struct, field
from msgspec.structs import replace

Labels = tuple[str | bool, ...]
# A metric's name, and the values of its own attributes.
Series = tuple[str, Labels]


class Distribution(Struct, kw_only=True):
    bucket_counts: list[int] = field(name="bucket_counts")
    sum: float = field(name="sum", default=0.0)
    min: float | None = field(name="min", default=None)
    max: float | None = field(name="max", default=None)

    def add(self, bucket: int, value: float) -> None:
        self.bucket_counts[bucket] += 1
        self.sum += value
        if self.min is None or value < self.min:
            self.min = value
        if self.max is None or value > self.max:
            self.max = value

    def since(self, earlier: "Distribution") -> "Distribution":
        pairs = zip(self.bucket_counts, earlier.bucket_counts, strict=True)
        counts = [max(now - before, 0) for now, before in pairs]
        return Distribution(bucket_counts=counts, sum=max(self.sum - earlier.sum, 0.0))


class Totals(Struct, kw_only=True):
    start_ns: int = field(name="start_ns", default_factory=time.time_ns)
    # That of the first shipper to export them: a receiver cannot add up a series that changes it.
    temporality: str = field(name="temporality", default="")
    # Set in a copy that is exported.
    time_ns: int = field(name="time_ns", default=0)
    counters: dict[Series, int | float] = field(name="counters", default_factory=dict)
    gauges: dict[Series, int | float] = field(name="gauges", default_factory=dict)
    histograms: dict[Series, Distribution] = field(name="histograms", default_factory=dict)
    # The hang that is going on has been counted.
    stalled: bool = field(name="stalled", default=False)

    def copy(self) -> "Totals":
        histograms = {
            series: replace(values, bucket_counts=list(values.bucket_counts))
            for series, values in self.histograms.items()
        }
        return replace(
            self, counters=dict(self.counters), gauges=dict(self.gauges), histograms=histograms
        )


class Exports(Struct, kw_only=True):
    """What deltas are measured from. It is stored before and after each export."""

    accepted: Totals | None = field(name="accepted", default=None)
    # Its answer is unknown, so it is sent again unchanged, which a receiver can tell is a repeat.
    pending: Totals | None = field(name="pending", default=None)
