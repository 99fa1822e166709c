import signal
import sys

import pytest

from otelprof._hooks.torch.rounds import Rounds

EVERY_STEP = ("--wait", 0, "--warmup", 0, "--active", 1000)

SELF_PORTRAIT = """
    import os, sys
    print(__name__, sys.argv[1:], os.path.basename(sys.argv[0]), sys.path[0])
    print(__spec__ and __spec__.name)
    print(sys.modules["__main__"].__dict__ is globals(), sorted(globals()))
    if "raise" in sys.argv:
        raise KeyError("mine")
    sys.exit(7)
"""


@pytest.mark.parametrize(("ending", "code"), [("exit", 7), ("raise", 1)])
@pytest.mark.parametrize("as_module", [False, True])
def test_a_script_sees_what_it_would_under_python(jobs, shipped, ending, code, as_module):
    script = jobs.write(SELF_PORTRAIT)
    words = (*(("-m", script.stem) if as_module else (script,)), "--wait", "a b", ending)
    env = {"PYTHONPATH": script.parent}
    plain = jobs.command(sys.executable, *words, **env).finish(code)
    ours = jobs.otelprof("run", *words, **env).finish(code)
    assert ours.out.replace(str(ours.folder), "") == plain.out.replace(str(plain.folder), "")
    assert [
        line for line in ours.err.splitlines() if "otelprof:" not in line
    ] == plain.err.splitlines()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_end_it_as_under_python(jobs, shipped, number):
    job = jobs.otelprof("run", jobs.write("import time; print('ready'); time.sleep(600)"))
    job.wait_for("ready")
    job.process.send_signal(number)
    job.finish(-number)


def test_a_missing_script_is_one_line(jobs):
    job = jobs.otelprof("run", "absent.py").finish(2)
    assert job.err.count("\n") == 1 and "absent.py" in job.err


TORCH = """
    import torch
    from torch.profiler import record_function
    nets = [torch.nn.Linear(4, 4) for _ in range(2)]
    optimizers = [torch.optim.SGD(net.parameters(), lr=0.1) for net in nets]
    for step in range(8):
        for net, optimizer in zip(nets, optimizers):
            for micro in range(3):
                with record_function("micro"), torch.cuda.nvtx.range("nvtx"):
                    net(torch.ones(2, 4)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
"""


def test_steps_are_found_with_accumulation_and_two_optimizers(jobs, shipped):
    assert jobs.otelprof("run", jobs.write(TORCH)).finish().warnings == []
    spans = shipped()
    assert list(spans.steps()) == [5, 6]
    assert spans.steps_with("micro") == spans.steps_with("nvtx") == [5] * 6 + [6] * 6
    linear = spans.named("aten::linear")[0]
    assert linear.attributes["otelprof.input.shapes"][0] == "[2,4]"
    assert {"nvtx", "micro"} <= set(spans.above(linear))


def test_a_captured_optimizer_steps_when_its_graph_is_replayed(jobs):
    source = """
        import torch
        from otelprof._hooks import inventory, lifetimes, loop
        class Graph:  # In place of a device.
            def capture_begin(self): pass
            def capture_end(self): pass
            def replay(self): print("replay", end=" ")
        torch.cuda.CUDAGraph = Graph
        loop.end_step = lambda framework: print("step", end=" ")
        inventory.hold(Graph, lifetimes.RUN)
        optimizers = [torch.optim.SGD([torch.ones(1)]) for _ in range(2)]
        whole, other = Graph(), Graph()
        for graph, captured in ((whole, optimizers), (other, [])):
            graph.capture_begin()
            for optimizer in captured:
                optimizer.step()
            graph.capture_end()
        for graph in (whole, other, whole):
            graph.replay()
        for optimizer in optimizers:
            optimizer.step()
    """
    assert jobs.python(source).finish().out == "replay step replay replay step step "


def test_a_script_with_its_own_profiler_keeps_working(jobs, shipped):
    source = """
        import torch
        net = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        def step():
            net(torch.ones(4)).sum().backward()
            optimizer.step()
        step()
        with torch.profiler.profile() as prof:
            step(); step()
        step()
        print(sum(event.name == "aten::linear" for event in prof.events()))
    """
    job = jobs.otelprof("run", *EVERY_STEP, jobs.write(source)).finish()
    assert job.out == "2\n" and list(shipped().steps()) == [0, 1, 2, 3]


def test_an_unmodified_jax_script(jobs, shipped):
    source = """
        import jax
        from jax.profiler import StepTraceAnnotation, TraceAnnotation
        @jax.jit
        def update(x):
            jax.debug.print("sum {}", x.sum())
            return x @ x
        for step in range(100, 104):
            with StepTraceAnnotation("train", step_num=step), TraceAnnotation("work", size=8):
                update(jax.numpy.ones((8, 8))).block_until_ready()
                jax.effects_barrier()
    """
    flags = ("--wait", 2, "--warmup", 0, "--active", 2)
    job = jobs.otelprof("run", *flags, jobs.write(source)).finish()
    assert job.out == "sum 64.0\n" * 4 and job.warnings == []
    spans = shipped()
    assert spans.steps_with("work") == [102, 103]
    assert [span.attributes["otelprof.step"] for span, _ in spans.events("debug_print")] == [
        102,
        103,
    ]
    assert spans.of_kind("op")


@pytest.mark.parametrize(
    ("existing", "order", "ends"),
    [
        ("a", "aaa", "a|a|a|"),
        ("ab", "ababab", "ab|ab|ab|"),
        ("ab", "aaa", "a|a|a|"),
        ("ab", "abaab", "ab|a|a|b"),
    ],
)
def test_a_round_of_optimizers_is_one_step(existing, order, ends):
    rounds, seen = Rounds(lambda: set(existing)), ""
    for optimizer in order:
        seen += "|" * rounds.ends_before(optimizer) + optimizer + "|" * rounds.ends_after(optimizer)
    assert seen == ends
