"""The shipper at rest, over a million steps, and as one `watch` for eight ranks."""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import psutil

from benchmarks.results import Result, show
from benchmarks.surroundings import surroundings
from otelprof._spool.documents import spools_in
from otelprof._spool.folder import file_sizes

_MB = 1e6
_TORCH_JOB = """
import sys, time, torch, otelprof, otelprof.torch
steps, wait, rate = map(int, sys.argv[1:])
x, began = torch.ones(2), time.monotonic()
plan = otelprof.schedule(wait=wait, warmup=1, active=2)
with otelprof.torch.profile(schedule=plan, record_shapes=True) as prof:
    for step in range(steps):
        with otelprof.range("work"):
            for _ in range(1000 if prof.current_action.value else 0):
                x.sin()
        prof.step()
        if step % 100 == 0:
            time.sleep(max(began + step / rate - time.monotonic(), 0))
    print(flush=True)
    input()
"""
_RANK = """
import sys, time, otelprof
with otelprof.profile(shipper="external", phases=False) as prof:
    began = time.monotonic()
    for step in range(int(sys.argv[1])):
        for number in range(100):
            with otelprof.range(("embed", "attend", "mix", "norm")[number % 4]):
                pass
        time.sleep(max(began + (step + 1) / 10 - time.monotonic(), 0))
        prof.step()
"""


def start(source: str, *arguments: object, **options) -> psutil.Popen:
    command = [sys.executable, "-c", source, *map(str, arguments)]
    return psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)


def cpu_share(process: psutil.Process, seconds: float) -> float:
    before = sum(process.cpu_times()[:2])
    time.sleep(seconds)
    return (sum(process.cpu_times()[:2]) - before) / seconds


def shipper_of(spools: Path) -> psutil.Process | None:
    """A shipper is no child of its job, but its command names the spool."""
    for process in psutil.process_iter(["cmdline"]):
        if any(word.startswith(f"{spools}/") for word in process.info["cmdline"] or ()):
            return process
    return None


def at_rest() -> list[Result]:
    with surroundings() as around:
        job = start(_TORCH_JOB, 10, 5, 10**9, stderr=subprocess.DEVNULL)
        job.stdout.readline()
        time.sleep(8)  # The window has gone, and so have the first metrics.
        shipper = shipper_of(around.spools)
        share, resident = cpu_share(shipper, 20), shipper.memory_info().rss
        job.communicate(b"\n")
    return [
        Result("shipper at rest, after a window", resident / _MB, 80, "MB allowed", at_most=1),
        Result("shipper at rest, CPU", share * 100, 1, "% of a core allowed", at_most=1),
    ]


def million_steps(steps: int = 1_000_000, rate: int = 2000) -> list[Result]:
    samples = []
    with surroundings() as around:
        job = start(_TORCH_JOB, steps, 9997, rate, stderr=subprocess.DEVNULL)
        began = time.monotonic()
        while time.monotonic() - began < steps / rate:
            time.sleep(1)
            if shipper := shipper_of(around.spools):
                both = (job, shipper)
                disk = sum(sum(file_sizes(spool).values()) for spool in spools_in(around.spools))
                memory = [process.memory_info().rss / _MB for process in both]
                samples.append((*memory, *(process.num_fds() for process in both), disk / _MB))
        job.communicate(b"\n")
    fifth = len(samples) // 5
    early, late = (
        map(median, zip(*part, strict=True))
        for part in (samples[fifth : 2 * fifth], samples[-fifth:])
    )
    names = ("job's memory", "shipper's memory", "job's files", "shipper's files", "disk")
    units = ("MB", "MB", "open", "open", "MB")
    return [
        Result(f"a million steps: {name}, late against early", after, before, unit, at_most=1.1)
        for name, unit, before, after in zip(names, units, early, late, strict=True)
    ]


def eight_ranks(seconds: int = 40) -> list[Result]:
    with surroundings() as around:
        command = [sys.executable, "-m", "otelprof", "watch", around.spools]
        watcher = psutil.Popen(command, stderr=subprocess.DEVNULL)
        ranks = [start(_RANK, seconds * 10) for _ in range(8)]
        time.sleep(8)
        share = cpu_share(watcher, seconds - 10)
        for rank in ranks:
            rank.communicate()
        watcher.terminate()
        watcher.wait()
    recorded = 8 * seconds * 10 * 102
    return [
        Result("watch, 8 ranks with every step shipped", share, 1, "core", at_most=0.5),
        Result("watch, spans that arrived", around.spans, recorded, "recorded", 1, 1),
    ]


def measure() -> list[Result]:
    return [*at_rest(), *eight_ranks(), *million_steps()]


if __name__ == "__main__":
    sys.exit(show(measure()))
