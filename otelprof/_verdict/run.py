"""A run as the verdict sees it: a few numbers for each rank's step, whatever they came from."""

from msgspec import Struct

StepKey = tuple[int, int]


class RankStep(Struct, kw_only=True):
    rank: int
    # None for a profile that marks no steps, which is measured as a whole.
    number: int | None
    lap: int = 0
    start_ns: int = 0
    duration_ns: int
    # Where the time went, with no overlap: phases, users' other ranges by name, and `other`.
    parts_ns: dict[str, int] = {}
    # Any measure of the batch that ranks can be compared by. Zero if unknown.
    input_size: int = 0
    compilations: int = 0
    paused_ns: int = 0
    # A framework's profiler was recording, which slows a step down.
    profiled: bool = False
    reason: str | None = None
    baseline_ns: int = 0
    error: str | None = None
    non_finite: bool = False
    # The innermost range that raised, or was open at a death.
    ended_in: str | None = None
    # Device totals by name, such as `busy_ns`.
    device: dict[str, int] = {}
    trace_id: str | None = None

    @property
    def key(self) -> StepKey:
        """The same on all ranks of one step, and in the order that steps ran."""
        return self.lap, -1 if self.number is None else self.number

    @property
    def total_ns(self) -> int:
        """The duration, and any device work or gap between steps that lies outside it."""
        return sum(self.parts_ns.values())


class Stall(Struct, kw_only=True):
    rank: int
    step: int | None
    waited_ns: int = 0
    open_ranges: tuple[str, ...] = ()
    last_collective: str | None = None
    collectives: int | None = None
    in_collective: bool = False
    phase: str | None = None
    stacks: str = ""
    # `stalled` until the rank has `recovered` or `died`.
    outcome: str = "stalled"
    trace_id: str | None = None


class Cost(Struct, gc=False):
    calls: int = 0
    total_ns: int = 0
    # Less the operators inside it.
    self_ns: int = 0


# By kind (`op` or `kernel`), name and input shapes.
Costs = dict[tuple[str, str, str], Cost]


class Run(Struct, kw_only=True):
    name: str
    attempt: int = 0
    world_size: int | None = None
    steps: list[RankStep] = []
    stalls: list[Stall] = []
    roles: dict[int, str] = {}
    hosts: dict[int, str] = {}
    costs: Costs = {}
    # Spans that were folded before they were sent, and so are missing from `costs`.
    folded: int = 0

    def ranks(self) -> list[int]:
        return sorted({step.rank for step in self.steps} | {stall.rank for stall in self.stalls})
