"""The pause at the end of a window of two steps with shapes: the length of that `step()` call.

Each figure is the median of interleaved rounds.
"""

import os
import sys
import time
from statistics import median

import torch
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import set_span_in_context

import otelprof.torch
from benchmarks import models
from benchmarks.results import Result, show
from benchmarks.surroundings import surroundings

_WAIT, _WARMUP, _ACTIVE = 1, 1, 2


def obvious_bridge(provider: TracerProvider):
    tracer = provider.get_tracer("bridge")

    def handle(prof) -> None:
        base_ns, spans = time.time_ns(), {}
        for event in prof.events():
            parent = spans.get(id(event.cpu_parent))
            spans[id(event)] = span = tracer.start_span(
                event.name,
                context=parent and set_span_in_context(parent),
                attributes={"shapes": list(map(str, event.input_shapes)), "thread": event.thread},
                start_time=base_ns + int(event.time_range.start * 1000),
            )
            span.end(base_ns + int(event.time_range.end * 1000))

    return handle


def pause_s(step, kind, **options) -> float:
    plan = otelprof.schedule(wait=_WAIT, warmup=_WARMUP, active=_ACTIVE, repeat=1)
    with kind(schedule=plan, record_shapes=True, **options) as prof:
        time.sleep(1.5)  # A job's first window comes long after its shipper has started.
        for _ in range(_WAIT + _WARMUP + _ACTIVE):
            step()
            began = time.perf_counter()
            prof.step()
        return time.perf_counter() - began


def measure_model(name: str, step, rounds: int) -> list[Result]:
    ours, board, obvious = [], [], []
    with surroundings() as around:
        provider = TracerProvider()
        exporter = OTLPSpanExporter(os.environ["OTELPROF_ENDPOINT"])
        provider.add_span_processor(BatchSpanProcessor(exporter))
        save = torch.profiler.tensorboard_trace_handler(str(around.folder / "board"))
        for number in range(rounds):
            ours.append(pause_s(step, otelprof.torch.profile))
            board.append(pause_s(step, torch.profiler.profile, on_trace_ready=save))
            if number % 3 == 0:
                bridge = obvious_bridge(provider)
                obvious.append(pause_s(step, torch.profiler.profile, on_trace_ready=bridge))
                provider.force_flush()
        provider.shutdown()
    ours_ms, board_ms, obvious_ms = (median(times) * 1000 for times in (ours, board, obvious))
    return [
        Result(f"{name}: pause against torch's handler", ours_ms, board_ms, "ms", at_most=1.1),
        Result(
            f"{name}: the obvious bridge's against ours", obvious_ms, ours_ms, "ms", at_least=12
        ),
    ]


def measure() -> list[Result]:
    return [
        *measure_model("small transformer", models.small_transformer(), 15),
        *measure_model("distilgpt2", models.distilgpt2(), 15),
    ]


if __name__ == "__main__":
    sys.exit(show(measure()))
