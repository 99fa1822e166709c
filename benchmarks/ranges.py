"""An empty range, beside the SDK's span, `record_function` and `nullcontext`.

torch is loaded with its compiler, as in a real job. Each figure is the best of interleaved rounds.
"""

import contextlib
import sys
import timeit

import torch
import torch._dynamo
from opentelemetry.sdk.trace import TracerProvider

import otelprof
from benchmarks.results import Result, show
from benchmarks.surroundings import surroundings
from otelprof._spool.records import HEAD, SEGMENT_BYTES

# A round fills a segment of the journal, so making one is part of the cost.
_ROUNDS, _CALLS = 12, SEGMENT_BYTES // (2 * HEAD.size)


def best_us(*expressions: str) -> list[float]:
    names = {
        "otelprof": otelprof,
        "contextlib": contextlib,
        "profiler": torch.profiler,
        "tracer": TracerProvider().get_tracer("baseline"),
    }
    timers = [timeit.Timer(f"with {text}: pass", globals=names) for text in expressions]
    rounds = [[timer.timeit(_CALLS) for timer in timers] for _ in range(_ROUNDS)]
    return [min(seconds) / _CALLS * 1e6 for seconds in zip(*rounds, strict=True)]


def measure() -> list[Result]:
    ours = 'otelprof.range("work")'
    idle, nothing = best_us(ours, "contextlib.nullcontext()")
    (theirs,) = best_us('profiler.record_function("work")')
    once = otelprof.schedule(wait=0, warmup=0, active=1, repeat=1)
    with surroundings(), otelprof.profile(schedule=once) as prof:
        prof.step()
        recording, sdk = best_us(ours, 'tracer.start_as_current_span("work")')
    return [
        Result("SDK span against an empty range", sdk, recording, "µs", at_least=12),
        Result("record_function against an empty range", theirs, recording, "µs"),
        Result("range with no profiler against nullcontext", idle, nothing, "µs", at_most=1.5),
    ]


if __name__ == "__main__":
    sys.exit(show(measure()))
