import asyncio
import gc
import random
import sys
import threading
import weakref

import numpy as np
import pytest
import torch

import otelprof
from tests.support.spans import step_of


def test_with_no_profiler_nothing_happens():
    with otelprof.step_range(3), otelprof.range("a", inputs=[1], attributes={"b": 2}):
        otelprof.mark("c")
    assert otelprof.range("d")(lambda: 4)() == 4
    assert "range" not in otelprof.__all__


def test_ranges_marks_and_attributes(shipped, said):
    @otelprof.range("decorated", attributes={"layer": 3})
    def work():
        otelprof.mark("loaded", attributes={"tokens": 4096, "loss": float("nan")})

    batch = {"x": (torch.zeros(32, 128), [np.zeros(2, np.int64)]), "label": "cat"}
    with otelprof.profile(service_name="svc", role="stage0") as prof:
        with otelprof.range("forward", inputs=batch):
            work()
        prof.step(samples=32, tokens=4096)
    spans = shipped()
    assert spans.above(spans.one("decorated")) == ["forward", "rank 0", "step"]
    forward = spans.one("forward").attributes
    assert forward["otelprof.input.shapes"] == ["[32,128]", "[2]"]
    assert forward["otelprof.input.dtypes"] == ["float32", "int64"]
    assert (forward["otelprof.device"], forward["otelprof.kind"]) == ("cpu", "range")
    ((span, event),) = spans.events("loaded")
    assert (span.name, span.attributes["layer"]) == ("decorated", 3)
    assert event.attributes["tokens"] == 4096 and event.attributes["loss"].lower() == "nan"
    step = spans.steps()[0]
    assert (step.attributes["otelprof.samples"], step.attributes["otelprof.tokens"]) == (32, 4096)
    assert (step.resource["service.name"], step.resource["otelprof.role"]) == ("svc", "stage0")
    assert said() == []


def test_random_nesting_arrives_as_it_was(shipped):
    chance, expected = random.Random(1), {}

    def nest(path, step):
        for _ in range(chance.randrange(4) if len(path) < 6 else 0):
            name = f"r{len(expected)}x"
            expected[name] = (path, step)
            with otelprof.range(name, attributes={"a": 1} if chance.random() < 0.3 else None):
                nest([name, *path], step)

    with otelprof.profile() as prof:
        for step in range(60):
            nest(["rank 0", "step"], step)
            prof.step()
    spans = shipped()
    assert len(expected) > 500
    assert {s.name: (spans.above(s), step_of(s)) for s in spans.of_kind("range")} == expected


def test_threads_and_tasks_keep_their_own_nesting(shipped):
    together = threading.Barrier(2)

    def on_thread(name):
        with otelprof.range(name):
            together.wait()
            with otelprof.range(f"in {name}"):
                together.wait()

    async def in_task(name):
        with otelprof.range(name):
            await asyncio.sleep(0.01)
            with otelprof.range(f"in {name}"):
                await asyncio.sleep(0.01)

    async def both():
        await asyncio.gather(in_task("c"), in_task("d"))

    with otelprof.profile() as prof:
        thread = threading.Thread(target=on_thread, args=("a",), name="helper")
        thread.start()
        on_thread("b")
        thread.join()
        asyncio.run(both())
        prof.step()
    spans = shipped()
    for name in "abcd":
        assert spans.above(spans.one(f"in {name}")) == [name, "rank 0", "step"]
    assert spans.one("a").attributes["thread.name"] == "helper"


def test_coroutines_and_generators_are_timed_to_their_end(shipped):
    @otelprof.range("generator")
    def numbers():
        with otelprof.range("first"):
            pass
        yield 1

    @otelprof.range("coroutine")
    async def wait():
        await asyncio.sleep(0.02)
        return 2

    with otelprof.profile():
        assert (list(numbers()), asyncio.run(wait())) == ([1], 2)
    spans = shipped()
    assert spans.above(spans.one("first"))[0] == "generator"
    assert spans.one("coroutine").end_ns - spans.one("coroutine").start_ns >= 19_000_000


def test_an_exception_marks_the_span_and_goes_on_unchanged(shipped):
    error = KeyError("gone")
    never = otelprof.schedule(wait=100, warmup=0, active=1)
    with pytest.raises(KeyError) as caught, otelprof.profile(schedule=never) as prof:
        prof.step()
        with otelprof.range("forward"):
            raise error
    assert caught.value is error
    spans = shipped()
    forward = spans.one("forward")
    assert forward.error == "KeyError: 'gone'"
    assert forward.events[0].attributes["exception.type"] == "KeyError"
    ((number, step),) = spans.steps().items()
    assert (number, step.attributes["otelprof.reason"], step.error) == (1, "failed", forward.error)


def test_only_metadata_is_read_and_no_tensor_is_kept(shipped):
    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            assert function.__name__ == "__get__", function
            return super().__torch_function__(function, types, args, kwargs)

    with otelprof.profile():
        tensor = torch.full((2,), 31337.0).as_subclass(Watched)
        alive = weakref.ref(tensor)
        with otelprof.range("r", inputs=tensor, attributes={"t": tensor, "in": [[tensor]]}):
            del tensor
            gc.collect()
            assert alive() is None
    span = shipped().one("r")
    assert span.attributes["t"] == "float32[2]" and "31337" not in repr(span.attributes)


def test_awkward_names_and_values_cost_nothing_else(shipped):
    names = ["", "x" * 100_000, "\ud800", "a\0b", "<b>%s{0}", 7, None]
    with otelprof.profile() as prof:
        for name in names:
            with otelprof.range(name, attributes={1: 1 << 80, "mixed": [1, "a"], "o": object()}):
                otelprof.mark(name)
        prof.step()
    ranges = shipped().of_kind("range")
    assert len(ranges) == len(names)
    assert ranges[0].attributes["1"] == str(1 << 80)


def test_events_are_bounded_and_the_rest_counted(shipped):
    with otelprof.profile(max_events_per_step=5) as prof:
        for _ in range(12):
            otelprof.mark("m")
        prof.step()
    spans = shipped()
    assert len(spans.events("m")) == 5
    assert spans.steps()[0].attributes["otelprof.events.dropped"] == 7


@pytest.mark.parametrize("schedule", [None, otelprof.schedule(wait=0, warmup=0, active=2)])
@pytest.mark.parametrize("count", [2_000, 120_000])
def test_every_range_arrives_or_is_counted_as_folded(shipped, count, schedule):
    with otelprof.profile(schedule=schedule, max_trace_bytes=100_000) as prof:
        prof.step()
        for _ in range(count):
            with otelprof.range("tiny"):
                pass
        prof.step()
    spans = [span for span in shipped() if step_of(span) == 1]
    folded = sum(span.attributes.get("otelprof.folded.count", 0) for span in spans)
    arrived = sum(span.name == "tiny" for span in spans)
    assert arrived > 100 and folded > 0
    assert 0 <= arrived + folded - count <= 20  # A collection may be folded too.


def test_names_with_counters_outgrow_the_table_and_still_arrive(jobs, shipped):
    source = """
        import otelprof
        with otelprof.profile() as prof:
            for number in range(9000):
                with otelprof.range(f"request {number} of many"):
                    pass
                if number % 1000 == 999:
                    prof.step()
    """
    jobs.python(source).finish()
    assert len({span.name for span in shipped().of_kind("range")}) == 9000


def test_the_surrounding_span_and_traceparent_become_links(shipped, monkeypatch):
    from opentelemetry.sdk.trace import TracerProvider

    monkeypatch.setenv("TRACEPARENT", f"00-{'a' * 32}-{'b' * 16}-01")
    tracer = TracerProvider().get_tracer("user")
    with tracer.start_as_current_span("train") as span, otelprof.profile() as prof:
        prof.step()
    context = span.get_span_context()
    own = (f"{context.trace_id:032x}", f"{context.span_id:016x}")
    assert shipped().one("step").links == [own, ("a" * 32, "b" * 16)]


def test_an_exceptions_cost_is_linear_in_the_ranges_that_it_crosses(shipped):
    def descend(depth):
        with otelprof.range("level"):
            return descend(depth - 1) if depth else 1 / 0

    def calls_at(depth):
        calls = []
        sys.setprofile(lambda *_: calls.append(None))
        with pytest.raises(ZeroDivisionError):
            descend(depth)
        sys.setprofile(None)
        return len(calls)

    with otelprof.profile():
        assert calls_at(600) < 3.3 * calls_at(200)
