import json

import pytest
import torch
from torch import nn

import otelprof
import otelprof.torch
from tests.support.cuda import BusyModel
from tests.support.simulated import MS
from tests.support.spans import step_of

pytestmark = pytest.mark.gpu
ONE_WINDOW = otelprof.schedule(wait=1, warmup=1, active=2, repeat=1)


def test_kernels_arrive_under_their_operators(shipped):
    x = torch.ones(256, 256, device="cuda")
    with otelprof.torch.profile(schedule=ONE_WINDOW, record_shapes=True) as prof:
        for _ in range(5):
            x @ x
            prof.step()
    spans = shipped()
    kernels = spans.of_kind("kernel")
    assert kernels and all("aten::mm" in spans.above(kernel) for kernel in kernels)
    assert {kernel.attributes["otelprof.device"] for kernel in kernels} == {"cuda:0"}
    assert kernels[0].attributes["otelprof.input.shapes"] == ["[256,256]"] * 2


def test_kernel_totals_are_those_of_torchs_own_file(shipped, said, tmp_path):
    layer = nn.TransformerEncoderLayer(256, 4, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 4).cuda(), torch.randn(8, 64, 256)
    optimizer = torch.optim.AdamW(model.parameters())
    with otelprof.torch.profile(schedule=ONE_WINDOW) as prof:
        for _ in range(5):
            model(x.cuda()).square().mean().backward()
            optimizer.step()
            torch.cuda.synchronize()
            prof.step()
    prof.export_chrome_trace(str(tmp_path / "own.json"))
    events = json.loads((tmp_path / "own.json").read_text())["traceEvents"]
    kernels = [event for event in events if event.get("cat") == "kernel"]
    spans = shipped()
    counts = [step.attributes["otelprof.kernel.count"] for step in spans.steps().values()]
    assert counts == [len(kernels) / 2] * 2
    total_ns = sum(s.attributes["otelprof.kernel.duration_ns"] for s in spans.steps().values())
    assert total_ns == pytest.approx(sum(event["dur"] for event in kernels) * 1000, abs=100)
    assert [step_of(span) for span in spans.of_kind("memcpy")][:1] == [2] and said() == []


def test_a_late_kernel_belongs_to_the_step_that_launched_it(shipped):
    model, x = BusyModel(), torch.ones(8, device="cuda")
    with otelprof.torch.profile(schedule=ONE_WINDOW) as prof:
        for step in range(5):
            model(x, 20 * step, 0).sum().backward()
            prof.step()
    spans = shipped()
    long = [span for span in spans.of_kind("kernel") if span.end_ns - span.start_ns > 5 * MS]
    in_steps = {step_of(s): (s.end_ns - s.start_ns) / MS for s in long if step_of(s) is not None}
    assert in_steps == {2: pytest.approx(40, rel=0.1), 3: pytest.approx(60, rel=0.1)}
    assert "phase: forward" in spans.above(long[-1])


def test_a_graphs_kernels_arrive_in_later_windows_too(jobs, shipped):
    source = """
        import torch, otelprof.torch
        x = torch.ones(256, 256, device="cuda")
        x @ x
        with otelprof.torch.profile(schedule=otelprof.schedule(wait=3, warmup=1, active=1)) as prof:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                (x @ x).relu()
            for _ in range(15):
                graph.replay()
                torch.cuda.synchronize()
                prof.step()
    """
    assert jobs.python(source).finish().warnings == []
    assert {step_of(span) for span in shipped().of_kind("kernel")} == {4, 9, 14}


@pytest.mark.parametrize("warm_up", [3, 6])
def test_an_unmodified_script_steps_when_it_replays_a_captured_step(jobs, shipped, warm_up):
    source = f"""
        import torch
        model, x = torch.nn.Linear(64, 64).cuda(), torch.ones(8, 64, device="cuda")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        def step():
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range({warm_up}):
                step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        for _ in range(120):
            graph.replay()
            torch.cuda.synchronize()
    """
    assert jobs.otelprof("run", jobs.write(source)).finish().warnings == []
    assert {step_of(span) for span in shipped().of_kind("kernel")} == {5, 6, 108, 109}


def test_nvtx_ranges_and_emit_nvtx(jobs, shipped):
    source = """
        import torch, otelprof.nvtx
        x = torch.ones(8, 8, device="cuda")
        with otelprof.profile() as prof:
            with torch.cuda.nvtx.range("torch's"), otelprof.nvtx.range("ours"):
                with torch.autograd.profiler.emit_nvtx():
                    x @ x
            prof.step()
    """
    assert jobs.python(source).finish().warnings == []
    spans = shipped()
    assert spans.above(spans.one("ours"))[0] == "torch's"


def test_an_unmodified_scripts_window_has_kernels(jobs, shipped):
    source = """
        import torch
        model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(4))).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        x = torch.randn(4096, 2048, device="cuda")
        for _ in range(60):
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            loss.item()
    """
    assert jobs.otelprof("run", jobs.write(source)).finish().warnings == []
    spans = shipped()
    assert {step_of(span) for span in spans.of_kind("kernel")} >= set(spans.steps()) != set()


def test_jax_kernels_belong_to_their_steps(jobs, shipped):
    pytest.importorskip("jax_plugins", reason="JAX has no plugin for the device")
    source = """
        import jax, otelprof.jax as ojax
        @jax.jit
        def update(w, step):
            w = jax.numpy.tanh(w @ w)
            ojax.debug_print("corner {}", w[0, 0], otelprof_step=step)
            return w
        w = jax.numpy.ones((4096, 4096))
        with ojax.profile(schedule=ojax.schedule(wait=2, warmup=1, active=2)):
            for step in range(10):
                with ojax.StepTraceAnnotation("train", step_num=step):
                    with ojax.TraceAnnotation("update"):
                        w = update(w, step)
    """
    job = jobs.python(source, JAX_PLATFORMS="cuda", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    assert job.finish().warnings == []
    spans = shipped()
    kernels = [span for span in spans.of_kind("kernel") if step_of(span) is not None]
    counts = [sum(step_of(span) == step for span in kernels) for step in (3, 4, 8, 9)]
    assert counts == [len(kernels) / 4] * 4 and kernels
    assert {span.attributes["otelprof.device"] for span in kernels} == {"cuda:0"}
    assert {span.attributes["otelprof.hlo.module"] for span in kernels} == {"jit_update"}
    assert all("update" in spans.above(span) for span in kernels)
    assert [step_of(span) for span, _ in spans.events("debug_print")] == [3, 4, 8, 9]
