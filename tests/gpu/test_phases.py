import time

import pytest
import torch
from torch import nn

import otelprof
from tests.support.cuda import BusyModel, device_ms, keep_busy
from tests.support.simulated import MS

pytestmark = pytest.mark.gpu


def test_phases_have_the_devices_times_and_the_host_never_waits(shipped, said):
    model, x = BusyModel(), torch.ones(8, device="cuda")
    with otelprof.profile() as prof:
        prof.step()
        keep_busy(1500)
        (blocked := torch.cuda.Event()).record()
        for _ in range(4):
            model(x, 10, 30).sum().backward()
            prof.step()
        assert not blocked.query()
        torch.cuda.synchronize()
    steps = shipped().steps()
    for step in (2, 3, 4):
        assert device_ms(steps[step], "forward") == pytest.approx(10, rel=0.1)
        assert device_ms(steps[step], "backward") == pytest.approx(30, rel=0.1)
        assert steps[step].attributes["otelprof.phase.backward.duration_ns"] < 20 * MS
    assert said() == []


def test_phases_survive_a_graph_capture_between_steps(shipped):
    model, x = nn.Linear(2048, 2048).cuda(), torch.ones(2048, 2048, device="cuda")
    with otelprof.profile() as prof, torch.no_grad():
        for _ in range(3):
            model(x)
            prof.step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = model(x)
        graph.replay()
        assert torch.equal(y, model(x))
    assert device_ms(shipped().steps()[1], "forward") > 0


def test_a_host_that_runs_many_steps_ahead_still_gets_device_times(shipped):
    model, x = BusyModel(), torch.ones(8, device="cuda")
    with otelprof.profile() as prof:
        for _ in range(300):
            model(x, 10, 0).sum().backward()
            prof.step()
        torch.cuda.synchronize()
    times = [device_ms(step, "forward") for step in shipped().steps().values()]
    assert sum(ms == pytest.approx(10, rel=0.1) for ms in times) >= 290


def test_a_loop_that_waits_for_its_device_now_and_then_has_no_slow_steps(shipped):
    model, x = BusyModel(), torch.ones(8, device="cuda")
    never = otelprof.schedule(wait=10_000, warmup=0, active=1)
    with otelprof.profile(schedule=never, slow_step_ratio=1.5) as prof:
        for step in range(100):
            loss = model(x, 200 if step == 73 else 10, 20).sum()
            loss.backward()
            if step % 10 == 9:
                loss.item()
            prof.step()
    steps = shipped().steps()
    assert list(steps) == [73]
    assert device_ms(steps[73], "forward") == pytest.approx(200, rel=0.1)


def test_training_gives_the_same_weights(shipped, said):
    def train(prof):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 64), nn.Dropout(), nn.Linear(64, 1)).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        scaler = torch.amp.GradScaler()
        data = torch.randn(64, 64)
        for x in torch.utils.data.DataLoader(data, batch_size=8, num_workers=2, pin_memory=True):
            with torch.autocast("cuda"):
                x = x.cuda(non_blocking=True)
                loss = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False).sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if prof:
                prof.step()
        return [parameter.tolist() for parameter in model.parameters()]

    expected = train(None)
    with otelprof.profile() as prof:
        assert train(prof) == expected
    spans = shipped()
    assert spans.steps_with("phase: forward") == list(range(8)) and said() == []
    for phase in ("data", "forward", "backward", "optimizer"):
        assert device_ms(spans.steps()[5], phase) > 0


def test_phases_follow_the_stream_that_the_job_uses(shipped):
    with otelprof.profile() as prof, torch.cuda.stream(torch.cuda.Stream()):
        model, x = BusyModel(), torch.ones(8, device="cuda")
        for _ in range(3):
            model(x, 10, 30).sum().backward()
            prof.step()
        torch.cuda.synchronize()
    assert device_ms(shipped().steps()[2], "backward") == pytest.approx(30, rel=0.1)


GRAPHS = """
    import sys, torch, otelprof
    from torch import nn
    def train(how, prof):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1)).cuda()
        optimizer = torch.optim.Adam(model.parameters(), capturable=True)
        x = torch.randn(64, 256, device="cuda")
        def step():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            prof and prof.step()
        if how == "whole step":
            (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for _ in range(3):
                    step()
            torch.cuda.current_stream().wait_stream(side)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
            for _ in range(3):
                graph.replay()
            torch.cuda.synchronize()
        elif how == "callables":
            model = torch.cuda.make_graphed_callables(model, (x,))
        else:
            torch._dynamo.reset()
            model = torch.compile(model, mode="reduce-overhead")
        for _ in range(8):
            step()
        return [parameter.tolist() for parameter in model.parameters()]
    with otelprof.profile() as prof:
        ours = train(sys.argv[1], prof)
    assert ours == train(sys.argv[1], None)
"""


@pytest.mark.parametrize("how", ["whole step", "callables", "compiled"])
def test_graph_capture_works_and_changes_nothing(jobs, shipped, how):
    assert jobs.python(GRAPHS, how).finish().warnings == []
    steps = shipped().steps()
    assert device_ms(steps[max(steps)], "forward") > 0


def test_a_job_that_uses_no_device_gets_no_context(jobs, shipped):
    source = """
        import torch, otelprof
        with otelprof.profile() as prof:
            for _ in range(3):
                torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()
                prof.step()
        print(torch.cuda.is_initialized())
    """
    assert jobs.python(source).finish().out == "False\n"


def test_a_devices_error_reaches_the_job_and_its_step_ships(jobs, shipped):
    source = """
        import time, torch, otelprof
        model = torch.nn.Embedding(4, 4).cuda()
        with otelprof.profile() as prof:
            for index in (0, 0, 0, 9):
                output = model(torch.tensor([index], device="cuda"))
                time.sleep(0.5)
                prof.step()
            output.sum().item()
    """
    job = jobs.python(source, _OTELPROF_STRICT=0).finish(code=1)
    assert "device-side assert" in job.err
    assert (
        "device-side assert" in shipped().events("exception")[-1][1].attributes["exception.message"]
    )


def test_device_memory_is_a_metric(shipped, receiver):
    held = torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
    with otelprof.profile() as prof:
        prof.step()
        time.sleep(0.1)
    points = [p for p in receiver.metrics() if p.attributes.get("otelprof.device") == "cuda:0"]
    assert max(point.value for point in points) >= held.numel()
