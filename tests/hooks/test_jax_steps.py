"""Unmodified JAX scripts print each step's number and batch, and otelprof must find the same."""

import json
import sys
import textwrap
from statistics import median

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otelprof._otlp.otlp_json import to_json
from tests.hooks.test_true_steps import EVERY_STEP, found, printed
from tests.support.backends import free_port

# Neighbours differ, and three shapes keep compiling short.
PARTS = """
import functools, json, time, jax, jax.numpy as jnp, numpy as np
def batches(count, rows=2):
    return (np.random.rand(rows, 3 + i % 3).astype("f") for i in range(count))
def ran(step, x):
    print("RAN", json.dumps([step, list(x.shape)]))
def init(key):
    return {"w": jax.random.normal(key, (2, 4)), "b": jnp.zeros(4)}
def loss(params, x):
    return ((x[:, :2] @ params["w"] + params["b"]) ** 2).mean()
def descend(params, grads):
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)
def train(params, x):
    value, grads = jax.value_and_grad(loss)(params, x)
    return descend(params, grads), value
def heavy(w):
    return jax.lax.fori_loop(0, 6, lambda _, w: jnp.tanh(w @ w), w)
params = jax.jit(init)(jax.random.key(0))
"""
LOOPS = {
    "with donation, helpers and evaluations": """
        step_of, evaluate = jax.jit(train, donate_argnums=0), jax.jit(loss)
        params = jax.jit(lambda params: jax.tree.map(jnp.abs, params))(params)
        [evaluate(params, np.ones((50, 2))) for _ in range(3)]
        for step, x in enumerate(batches(9)):
            ran(step, x)
            params, value = step_of(params, jnp.asarray(x) * 2)
            if step % 4 == 0:
                [evaluate(params, np.ones((50, 2)) * i) for i in range(3)]
    """,
    "a method, with a key, constants and a flag": """
        class Trainer:
            @functools.partial(jax.jit, static_argnames=("self", "learn"))
            def run(self, params, frozen, key, *, x, learn):
                return train(params, x + frozen[0, 0]) if learn else loss(params, x)
        trainer, frozen = Trainer(), jnp.ones((2, 7))
        for step, x in enumerate(batches(8)):
            ran(step, x)
            params, _ = trainer.run(params, frozen, jax.random.PRNGKey(step), x=x, learn=True)
            if step == 5:
                trainer.run(params, frozen, None, x=np.ones((50, 2)), learn=False)
    """,
    "gradients and their update apart": """
        from jax import jit
        gradients, update = jit(jax.grad(loss)), jit(descend)
        for step, x in enumerate(batches(7)):
            ran(step, x)
            params = update(params, gradients(params, x))
    """,
    "an optimizer outside jit, and torch's loader": """
        from torch.utils.data import DataLoader
        gradients = jax.jit(jax.grad(loss))
        for step, x in enumerate(DataLoader(list(batches(7)), None, collate_fn=np.asarray)):
            ran(step, x)
            params = descend(params, gradients(params, x))
    """,
    "compiled ahead of time": """
        programs = {x.shape: jax.jit(train).lower(params, x).compile() for x in batches(3)}
        for step, x in enumerate(batches(7)):
            ran(step, x)
            params, _ = programs[x.shape](params, x)
    """,
    "with batches that a thread prepares, and a metric of the parameters": """
        import queue, threading
        prepare, step_of, ready = jax.jit(lambda x: x * 2), jax.jit(train), queue.Queue(1)
        norm = jax.jit(lambda params: params["w"].sum())
        threading.Thread(target=lambda: [ready.put(prepare(x)) for x in batches(7)]).start()
        for step in range(7):
            ran(step, x := ready.get())
            params, _ = step_of(params, x)
            norm(params)
    """,
    "inference": """
        predict = jax.jit(loss)
        for step, x in enumerate(batches(7)):
            ran(step, x)
            predict(params, x)
    """,
    "annotated, with two calls in a step": """
        step_of = jax.jit(train)
        for step, x in enumerate(batches(6), 100):
            with jax.profiler.StepTraceAnnotation("train", step_num=step):
                for _ in range(1 + (step > 100)):
                    ran(step, x)
                    params, _ = step_of(params, x := x + 1)
    """,
    "torch, with a jitted helper": """
        import torch
        model, double = torch.nn.Linear(1, 1), jax.jit(lambda x: x * 2)
        double(np.ones(3))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step, x in enumerate(torch.utils.data.DataLoader(list(batches(6)), None)):
            ran(step, x)
            double(double(np.ones(3)))
            model(x[:, :1]).sum().backward()
            optimizer.step()
    """,
}


def run(jobs, body, *flags, **variables):
    script = jobs.write(PARTS + textwrap.dedent(body))
    job = jobs.otelprof("run", *(flags or EVERY_STEP), script, **variables).finish()
    assert [line for line in job.warnings if "window" not in line] == []
    return job


def stated(spans, name):
    return {number: step.attributes.get(name) for number, step in spans.steps().items()}


@pytest.mark.parametrize("name", LOOPS)
def test_steps_are_the_scripts_own(jobs, shipped, name):
    job, spans = run(jobs, LOOPS[name]), shipped()
    assert len(printed(job)) >= 6 and found(spans) == printed(job)
    assert [number for number in spans.steps_with("rank 0") if number is not None] == [
        *printed(job)
    ]
    timed = [ns is not None for ns in stated(spans, "otelprof.step.device_ns").values()]
    assert not any(timed) if name.startswith("torch") else all(timed[:-1])


def test_pmap_counts_every_devices_samples_and_parameters_are_no_batch(jobs, shipped):
    body = """
    step_of, params = jax.pmap(train), jax.tree.map(lambda p: jnp.stack([p, p]), params)
    for step in range(4):
        params, _ = step_of(params, np.random.rand(2, 3, 5))
    """
    run(jobs, body, XLA_FLAGS="--xla_force_host_platform_device_count=2")
    assert found(shipped()) == dict.fromkeys(range(4), (6, ["[2,3,5]"]))


def test_parameters_and_gradients_are_no_batch(jobs, shipped):
    body = """
    gradients, norm = jax.jit(jax.grad(lambda w: (w @ w).sum())), jax.jit(lambda w: w.sum())
    update = jax.jit(lambda state, g: (state[0] - g, state[1] + g))
    state = jnp.eye(4), jnp.eye(4)
    for step in range(6):
        state = update(state, gradients(state[0]))
        norm(state[0])
    """
    run(jobs, body)
    assert found(shipped()) == dict.fromkeys(range(1, 6), (None, None))


def test_a_spawned_worker_is_recorded(jobs, shipped):
    source = """
    import multiprocessing, jax
    def work():
        update, w = jax.jit(lambda w: w + 1), jax.numpy.eye(2)
        for step in range(8):
            w = update(w)
    if __name__ == "__main__":
        (worker := multiprocessing.get_context("spawn").Process(target=work)).start()
        worker.join()
    """
    jobs.otelprof("run", *EVERY_STEP, jobs.write(source)).finish()
    assert sorted(shipped().steps())[-4:] == [4, 5, 6, 7]


def test_a_recompilation_says_which_shapes_changed(jobs, shipped):
    run(jobs, "f = jax.jit(train)\nfor x in batches(2): params, _ = f(params, x)")
    compiles = sorted(shipped().named("compile: train"), key=lambda span: span.start_ns)
    changes = [span.attributes.get("otelprof.compile.changed") for span in compiles]
    assert changes == [None, ["x: float32[2,3] -> float32[2,4]"]]


@pytest.mark.parametrize("donated", [(), 0])
def test_a_host_that_runs_ahead_gets_the_devices_times(jobs, shipped, donated):
    body = f"""
    update, w = jax.jit(heavy, donate_argnums={donated}), jnp.eye(400)
    w = update(w).block_until_ready()
    began = time.monotonic_ns()
    for step in range(1, 21):
        w = update(w)
        if step % 10 == 0:
            w.block_until_ready()
    print(time.monotonic_ns() - began)
    """
    job, spans = run(jobs, body, "--wait", 0, "--warmup", 0, "--active", 21), shipped()
    times = [ns for step, ns in stated(spans, "otelprof.step.device_ns").items() if step and ns]
    assert len(times) >= 10 and 0.3 < median(times) / (int(job.out) / 20) < 1.5
    assert set(stated(spans, "otelprof.batch.shapes").values()) == {None}
    assert donated != 0 or any(stated(spans, "otelprof.step.device_mean_of").values())


@pytest.mark.parametrize(
    ("given", "returns", "is_exact"),
    [
        ("w", "w, w.sum()", True),
        ("w", "w, None", False),
        # A CPU can overlap runs that do not depend on each other.
        ("np.eye(300)", "w, w.sum()", False),
        ("jax.device_put(w, split)", "w, w.sum()", False),
    ],
)
def test_a_debug_event_is_in_its_own_step_or_gives_a_range(jobs, shipped, given, returns, is_exact):
    body = f"""
    @functools.partial(jax.jit, donate_argnums=0)
    def update(w, step):
        w = heavy(w)
        jax.debug.callback(lambda step, loss: None, step=step, loss=w.sum())
        return {returns}
    w, mesh = jnp.eye(300), jax.sharding.Mesh(np.array(jax.devices()), ("d",))
    split = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("d"))
    for step in range(20):
        w, _ = update({given}, step)
    """
    run(jobs, body, XLA_FLAGS="--xla_force_host_platform_device_count=2")
    events = shipped().events("debug_callback")
    assert len(events) == 20
    for span, event in events:
        number = span.attributes["otelprof.step"]
        first, last = event.attributes.get("otelprof.debug.steps", (number, number))
        assert first <= event.attributes["otelprof.debug.value.step"] <= last
        assert first == last or not is_exact


def test_the_compilation_cache_has_the_same_keys_and_hits(jobs, shipped, tmp_path):
    script = jobs.write(
        PARTS + "events = []\njax.monitoring.register_event_listener(lambda e: events.append(e))\n"
        "jax.jit(lambda *args: jax.jit(train)(*args))(params, np.ones((2, 3)))\n"
        "print([event for event in events if event.endswith(('hits', 'misses'))])"
    )
    cache = {
        "JAX_COMPILATION_CACHE_DIR": tmp_path / "cache",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }
    assert "misses" in jobs.command(sys.executable, script, **cache).finish().out
    keys = set((tmp_path / "cache").iterdir())
    out = jobs.otelprof("run", script, **cache).finish().out
    assert "hits" in out and "misses" not in out and set((tmp_path / "cache").iterdir()) == keys


@pytest.mark.parametrize(
    ("kind", "annotated"), [("straggler", False), ("straggler", True), ("stall", False)]
)
def test_processes_are_one_run_and_the_slow_one_is_named(
    jobs, shipped, receiver, tmp_path, kind, annotated
):
    source = f"""
    import contextlib, sys, time, jax, numpy as np
    from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
    rank, address = int(sys.argv[1]), "127.0.0.1:{free_port()}"
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mesh = Mesh(np.array(jax.devices()), ("d",))
    def place(x, *axes):
        return jax.make_array_from_process_local_data(NamedSharding(mesh, P(*axes)), x.astype("f"))
    update, w = jax.jit(lambda w, x: (w - x.mean(), x.sum())), place(np.eye(4))
    for step in range(20):
        time.sleep(0.02 + rank * {"0.08" if kind == "straggler" else "10 * (step == 12)"})
        marked = jax.profiler.StepTraceAnnotation("train", step_num=step) if {annotated} else None
        with marked or contextlib.nullcontext():
            w, loss = update(w, place(np.random.rand(8, 3), "d"))
        float(loss)
    """
    script = jobs.write(source)
    for job in [
        jobs.otelprof("run", *EVERY_STEP, script, rank, OTELPROF_STALL_TIMEOUT_S=4)
        for rank in range(2)
    ]:
        assert job.finish().warnings == []
    steps = shipped().steps(rank=1)
    assert [step.attributes.get("otelprof.samples") for step in steps.values()] == [8] * 20
    requests = (ExportTraceServiceRequest.FromString(one.body) for one in receiver.requests)
    (file := tmp_path / "run.jsonl").write_bytes(b"\n".join(map(to_json, requests)))
    report = json.loads(jobs.otelprof("report", "--json", file).finish().out)
    assert len(report["runs"]) == 1
    named = [(finding["kind"], finding["rank"]) for finding in report["findings"]]
    assert (kind, 1) in named and (kind, 0) not in named
