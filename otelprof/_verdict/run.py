"""A run as the verdict sees it: a few numbers for each rank's step, whatever they came from."""

from msgspec import Struct

from otelprof._core.step_record import Stall, StepRecord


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
    steps: list[StepRecord] = []
    stalls: list[Stall] = []
    roles: dict[int, str] = {}
    hosts: dict[int, str] = {}
    costs: Costs = {}
    # Spans that were folded before they were sent, and so are missing from `costs`.
    folded: int = 0
    # Why steps on a GPU have no kernels, and how to get them.
    kernels_untraced: str | None = None

    def ranks(self) -> list[int]:
        return sorted({step.rank for step in self.steps} | {stall.rank for stall in self.stalls})
