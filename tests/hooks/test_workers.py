"""The job's children are recorded if they train, and pay nothing if they do not."""

import sys

import pytest

from tests.support.backends import eventually
from tests.support.jobs import spools

EVERY_STEP = ("--wait", 0, "--warmup", 0, "--active", 1000)
LAUNCHER = """
    import multiprocessing, os, subprocess, sys

    def train(rank, fails=False):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
        import otelprof
        for step in range(3):
            with otelprof.step_range(step):
                pass
        if fails:
            with otelprof.step_range(3):
                raise KeyError("mine")

    if __name__ == "__main__":
        way = sys.argv[1]
        if way.isdigit():
            train(way)
        elif way == "subprocess":
            ranks = [subprocess.Popen([sys.executable, __file__, rank]) for rank in "01"]
            print([rank.wait() for rank in ranks])
        else:
            context = multiprocessing.get_context(way)
            ranks = [context.Process(target=train, args=(r, r == 1)) for r in (0, 1)]
            [rank.start() for rank in ranks]
            print([rank.join() or rank.exitcode for rank in ranks])
"""


def reasons(spans):
    return {span.attributes.get("otelprof.reason") for span in spans} - {None}


@pytest.mark.parametrize("way", ["fork", "spawn", "forkserver", "subprocess"])
def test_a_launchers_ranks_are_one_run(jobs, shipped, way):
    job = jobs.otelprof("run", *EVERY_STEP, jobs.write(LAUNCHER), way).finish()
    assert job.warnings == [] and job.out == ("[0, 0]\n" if way == "subprocess" else "[0, 1]\n")
    spans = shipped()
    assert list(spans.steps(0)) == [0, 1, 2] == list(spans.steps(1))[:3]
    assert spans.steps(0)[2].trace_id == spans.steps(1)[2].trace_id
    assert reasons(spans) == (set() if way == "subprocess" else {"failed"})


def test_a_pool_pays_only_in_the_worker_that_trains_and_its_end_is_no_death(jobs, shipped):
    source = """
        import multiprocessing, os, otelprof
        def count_spools(_):
            return len(os.listdir(os.environ["OTELPROF_SPOOL_DIR"]))
        def train(_):
            with otelprof.step_range(5):
                pass
        with multiprocessing.get_context("fork").Pool(3) as pool:
            print(max(pool.map(count_spools, range(9))))
            pool.map(train, [0])
            print(max(pool.map(count_spools, range(9))))
    """
    job = jobs.otelprof("run", jobs.write(source)).finish()
    eventually(lambda: not spools())
    assert (job.out, job.err) == ("1\n2\n", "")
    assert list(shipped().steps()) == [5] and reasons(shipped()) == set()


def test_a_ranks_helper_does_not_pass_for_that_rank(jobs, shipped):
    source = """
        import multiprocessing, otelprof
        def train():
            with otelprof.step_range(5):
                pass
        train()
        helper = multiprocessing.get_context("fork").Process(target=train)
        helper.start(); helper.join()
    """
    place = {"RANK": 1, "WORLD_SIZE": 2, "SLURM_JOB_ID": 7, "ranks_per_trace": 1}
    jobs.otelprof("run", jobs.write(source), **place).finish()
    rank, helper = (shipped().one(f"rank {number}") for number in (1, 0))
    assert rank.resource["otelprof.run.id"] == "7" != helper.resource["otelprof.run.id"]


@pytest.mark.parametrize("has_its_own", [False, True])
def test_a_python_child_finds_its_surroundings_as_they_were(jobs, shipped, tmp_path, has_its_own):
    source = """
        import os, subprocess, sys
        os.putenv("UNLISTED", "kept")
        look = '''import os, sys; print(sys.path, sorted(sys.modules), os.getenv("UNLISTED"),
            [(k, v) for k, v in os.environ.items() if "PYTHON" in k or "PARENT" in k],
            getattr(sys.modules.get("sitecustomize"), "MINE", None))'''
        for flags in ([], ["-I"], ["-S"]):
            subprocess.run([sys.executable, *flags, "-c", look], check=True)
        subprocess.run([sys.executable, "-c", look], env={}, check=True)
        subprocess.run(["./absent/python"])
    """
    script, env = jobs.write(source), {}
    if has_its_own:
        (tmp_path / "sitecustomize.py").write_text("MINE = 1")
        env = {"PYTHONPATH": ":".join([str(tmp_path), *sys.path])}
    plain = jobs.command(sys.executable, script, **env).finish(1)
    ours = jobs.otelprof("run", script, **env).finish(1)
    assert (ours.out, ours.err) == (plain.out, plain.err)


def test_one_line_records_a_process_that_we_did_not_start(jobs, shipped):
    source = """
        import cloudpickle, os, otelprof, subprocess, torch
        stock = os._exit, subprocess.Popen._execute_child
        @otelprof.run(service_name="actor")
        def train():
            net = torch.nn.Linear(4, 1)
            optimizer = torch.optim.SGD(net.parameters(), 0.1)
            for _ in range(8):
                net(torch.ones(4)).backward()
                optimizer.step()
        for _ in range(2):
            cloudpickle.loads(cloudpickle.dumps(train))()
        print(stock == (os._exit, subprocess.Popen._execute_child))
    """
    job = jobs.python(source).finish()
    assert (job.out, job.warnings) == ("True\n", [])
    assert shipped().steps_with("aten::linear") == [5, 6, 5, 6]


def test_ranks_are_one_run_before_their_first_step_ends(jobs, shipped, receiver, tmp_path):
    source = """
        import multiprocessing, sys, time, torch, torch.distributed as dist
        def train(rank):
            dist.init_process_group("gloo", sys.argv[1], rank=rank, world_size=2)
            torch.optim.SGD([torch.ones(1)])
            with torch.profiler.record_function("first batch"):
                time.sleep(600)
        for rank in (0, 1):
            multiprocessing.get_context("fork").Process(target=train, args=(rank,)).start()
    """
    settings = {"stall_timeout_s": 1, "GLOO_SOCKET_IFNAME": "lo"}
    jobs.otelprof("run", jobs.write(source), f"file://{tmp_path}/store", **settings)
    eventually(lambda: sum(span.name == "stall" for span in receiver.spans()) == 2)
    stalls = [span for span in receiver.spans() if span.name == "stall"]
    assert {span.resource["otelprof.rank"] for span in stalls} == {0, 1}
    assert len({(span.resource["otelprof.run.id"], span.trace_id) for span in stalls}) == 1


def test_a_restart_is_the_next_attempt_of_its_run(jobs, shipped, receiver):
    source = """
        import os, otelprof
        with otelprof.step_range(5):
            pass
        raise SystemExit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
    """
    jobs.torchrun(1, "--max-restarts=1", "-m", "otelprof", "run", jobs.write(source)).finish()
    runs = {(s.resource["otelprof.run.id"], s.resource["otelprof.run.attempt"]) for s in shipped()}
    first, second = sorted(runs)
    assert first[0] == second[0] and (first[1], second[1]) == (0, 1)


@pytest.mark.parametrize(("code", "found"), [(0, set()), (3, {"died"})])
def test_a_hard_exit_is_a_death_only_with_an_error_code(jobs, shipped, code, found):
    source = f"""
        import os, otelprof
        with otelprof.step_range(5):
            pass
        os._exit({code})
    """
    jobs.otelprof("run", jobs.write(source)).finish(code)
    eventually(lambda: not spools())
    assert 5 in shipped().steps() and reasons(shipped()) == found
