"""The measurements of one rank's step, which feed metrics and findings."""

from msgspec import Struct


class StepSummary(Struct, kw_only=True):
    number: int
    start_ns: int
    # On the device's clock where that is known.
    duration_ns: int
    # By phase: time in it, less the phases inside it. Likewise.
    phases_ns: dict[str, int] = {}
    # By name: total time in the user's top-level ranges.
    ranges_ns: dict[str, int] = {}
    samples: int = 0
    tokens: int = 0
    batch_elements: int = 0
    compilations: int = 0
    # Start-up or a profiling window inflated this step, so it is no evidence of a fault.
    disturbed: bool = False
    # The step's `otelprof.reason`.
    reason: str | None = None
