"""Whether a step is slow against its rank's own pace, and whether it may ship for that."""

from statistics import median

from msgspec import Struct, field

_REMEMBERED_STEPS = 64
_LEAST_STEPS = 8
# A scheduler's hiccup doubles a short step, and is nobody's fault.
_LEAST_EXCESS_NS = 10_000_000
# In median absolute deviations. For normal noise this is about four standard deviations.
_LEAST_DEVIATIONS = 6

BLOCK_STEPS = 100
SHIPPED_PER_BLOCK = 3


class Pace(Struct):
    """Slow steps count too, so that a lasting change becomes the baseline."""

    durations_ns: list[int] = field(name="durations_ns", default_factory=list)
    # Disturbed steps too: the best guess until there are others.
    latest_ns: int = field(name="latest_ns", default=0)
    on_device: bool = field(name="on_device", default=False)

    @property
    def usual_ns(self) -> int:
        return int(median(self.durations_ns)) if self.durations_ns else self.latest_ns

    def use_clock(self, on_device: bool) -> None:
        """Lengths on the host's clock and on a device's do not compare."""
        if on_device != self.on_device:
            self.on_device = on_device
            self.durations_ns.clear()

    def add(self, duration_ns: int, disturbed: bool) -> None:
        self.latest_ns = duration_ns
        if not disturbed:
            self.durations_ns.append(duration_ns)
            del self.durations_ns[:-_REMEMBERED_STEPS]

    def is_slow(self, duration_ns: int, ratio: float) -> bool:
        if not ratio or duration_ns < _LEAST_EXCESS_NS or len(self.durations_ns) < _LEAST_STEPS:
            return False
        usual_ns = self.usual_ns
        excess_ns = duration_ns - usual_ns
        if duration_ns < ratio * usual_ns or excess_ns < _LEAST_EXCESS_NS:
            return False
        spread_ns = median(abs(other - usual_ns) for other in self.durations_ns)
        return excess_ns > _LEAST_DEVIATIONS * spread_ns


class Quota(Struct):
    """Counts in blocks of step numbers and not of time, so that ranks tend to choose alike."""

    block: int = field(name="block", default=-1)
    first_ordinal: int = field(name="first_ordinal", default=0)
    used: dict[str, int] = field(name="used", default_factory=dict)

    def admit(self, reason: str, step: int, ordinal: int) -> bool:
        """`ordinal` counts the steps run, which renews the quota of a loop that repeats numbers."""
        if step // BLOCK_STEPS > self.block or ordinal - self.first_ordinal >= BLOCK_STEPS:
            self.block, self.first_ordinal, self.used = step // BLOCK_STEPS, ordinal, {}
        self.used[reason] = self.used.get(reason, 0) + 1
        return self.used[reason] <= SHIPPED_PER_BLOCK
