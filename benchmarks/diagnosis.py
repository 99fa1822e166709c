"""How often `otelprof report` names the rank and phase of a fault planted in a real job."""

import json
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.results import Result, show
from benchmarks.surroundings import surroundings
from otelprof._otlp.decode import scopes_of
from otelprof._otlp.otlp_json import to_json
from otelprof._report.load import load_runs
from otelprof._spool.documents import spools_in
from otelprof._verdict.verdict import reach_verdict

STALL_TIMEOUT_S = 4
# For each fault, the phases that would be right. `None` stands for any.
SLOWDOWNS = {
    "loader": {"data"},
    "forward": {"forward"},
    "backward": {"backward"},
    "gc": {"gc"},
    "inputs": {"forward", "backward"},
}
ENDINGS = {"skip": None, "kill": None}


class Lab:
    def __init__(self) -> None:
        self.messages: list = []
        # For each `stall` span, from the start of the silence to its arrival.
        self.stall_delays_s: list[float] = []
        self._runs = 0

    def accept(self, message) -> None:
        self.messages.append(message)
        for span in (span for scope in scopes_of(message) for span in scope.spans):
            if span.name == "stall":
                self.stall_delays_s.append(time.time() - span.start_time_unix_nano / 1e9)

    def findings(self, fault: str | None, rank: int = 0, slowdown: float = 0.0) -> list:
        self._runs += 1
        self.messages.clear()
        case = {"fault": fault, "rank": rank, "slowdown": slowdown, "run_id": f"run{self._runs}"}
        case["timeout_s"] = STALL_TIMEOUT_S
        print(json.dumps(case), file=self.jobs.stdin, flush=True)
        assert self.jobs.stdout.readline()
        deadline = time.monotonic() + 60
        while spools_in(self.around.spools) and time.monotonic() < deadline:
            time.sleep(0.1)
        path = self.around.folder / "spans.jsonl"
        path.write_bytes(b"\n".join(to_json(message).strip() for message in self.messages))
        (run,) = load_runs([path]).runs
        return reach_verdict(run).findings


@contextmanager
def laboratory() -> Iterator[Lab]:
    lab = Lab()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    command = [sys.executable, "-m", "benchmarks.faulty_job"]
    with (
        surroundings(lab.accept) as lab.around,
        subprocess.Popen(command, cwd=Path(__file__).parents[1], text=True, **pipes) as lab.jobs,
    ):
        yield lab


def is_right(findings: list, fault: str, rank: int) -> bool:
    """Only the first finding counts."""
    phases = (SLOWDOWNS | ENDINGS)[fault]
    return (
        bool(findings)
        and findings[0].rank == rank
        and findings[0].phase in (phases or {findings[0].phase})
    )


def measure(faulty: int = 40, endings: int = 6, clean: int = 20) -> list[Result]:
    chance = random.Random(2026)
    faults = [*SLOWDOWNS] * (faulty // len(SLOWDOWNS)) + [*ENDINGS] * (endings // len(ENDINGS))
    right = dict.fromkeys((True, False), 0)
    alarms = 0
    with laboratory() as lab:
        for fault in faults:
            rank, slowdown = chance.randrange(4), chance.uniform(0.2, 0.6)
            findings = lab.findings(fault, rank, slowdown)
            right[fault in SLOWDOWNS] += is_right(findings, fault, rank)
            if not is_right(findings, fault, rank):
                print(
                    f"wrong: {fault} by {slowdown:.0%} on rank {rank}: {findings[:1]}", flush=True
                )
        for _ in range(clean):
            if findings := lab.findings(None):
                alarms += 1
                print(f"false alarm: {findings[0].summary}", flush=True)
    late_s = max(lab.stall_delays_s) - STALL_TIMEOUT_S
    return [
        Result("slowdowns with rank and phase right", right[True], faulty, "runs", at_least=0.95),
        Result(
            "hangs and deaths with the rank right", right[False], endings, "runs", at_least=0.95
        ),
        Result("clean runs with a finding", alarms, clean, "runs", at_most=0),
        Result("a hang's latest arrival after its timeout", late_s, 5, "s allowed", at_most=1),
    ]


if __name__ == "__main__":
    sys.exit(show(measure(*map(int, sys.argv[1:]))))
