"""Whether a step is slow against its rank's own pace, and whether it may ship for that."""

from statistics import median

from msgspec import Struct

_REMEMBERED_STEPS = 64
_LEAST_STEPS = 8
_DEVICE_PATIENCE = 128
# A scheduler's hiccup doubles a short step, and is nobody's fault.
_LEAST_EXCESS_NS = 10_000_000
# In median absolute deviations. For normal noise this is about four standard deviations.
_LEAST_DEVIATIONS = 6

BLOCK_STEPS = 100
SHIPPED_PER_BLOCK = 3


class Pace(Struct):
    """Slow steps count too, so that a lasting change becomes the baseline."""

    durations_ns: list[int] = []
    # Disturbed steps too: the best guess until there are others.
    latest_ns: int = 0
    # For how many more steps the device's clock is expected. Zero while the host's is in use.
    device_patience: int = 0

    @property
    def usual_ns(self) -> int:
        return int(median(self.durations_ns)) if self.durations_ns else self.latest_ns

    def choose_clock(self, host_ns: int, device_ns: int) -> int:
        """The length to judge a step by, or zero if it has none that compares with the others.

        A host that runs ahead of its device has short steps, and a long one whenever it waits.
        """
        was_on_device = self.device_patience > 0
        self.device_patience = _DEVICE_PATIENCE if device_ns else max(self.device_patience - 1, 0)
        if was_on_device != (self.device_patience > 0):
            self.durations_ns.clear()
        return device_ns if self.device_patience else host_ns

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

    block: int = -1
    first_ordinal: int = 0
    used: dict[str, int] = {}

    def admit(self, reason: str, step: int, ordinal: int) -> bool:
        """`ordinal` counts the steps run, which renews the quota of a loop that repeats numbers."""
        if step // BLOCK_STEPS > self.block or ordinal - self.first_ordinal >= BLOCK_STEPS:
            self.block, self.first_ordinal, self.used = step // BLOCK_STEPS, ordinal, {}
        self.used[reason] = self.used.get(reason, 0) + 1
        return self.used[reason] <= SHIPPED_PER_BLOCK
