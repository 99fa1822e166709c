import re

from otelprof._spool.capture import live_ranks
from tests.support.backends import eventually
from tests.support.jobs import spool_root
from tests.support.spans import Spans, step_of

# Ranks keep in step by the clock, and end when their input does.
JOB = """
    import select, sys, time, torch, otelprof, otelprof.torch
    never = otelprof.schedule(wait=10**9, warmup=0, active=1)
    slow_steps = set(map(int, sys.argv[1:]))
    with otelprof.torch.profile(schedule=never, on_trace_ready=lambda _: print("handler")) as prof:
        print("ready")
        input()
        while not select.select([sys.stdin], [], [], 2 if prof.step_num in slow_steps else 0.1)[0]:
            torch.ones(2).sin()
            prof.step()
"""


def start(jobs, *slow_steps, **settings):
    ranks = [
        jobs.python(JOB, *slow_steps, RANK=rank, WORLD_SIZE=2, run_id="live", **settings)
        for rank in range(2)
    ]
    for job in ranks:
        job.wait_for("ready")
    for job in ranks:
        job.go_on()
    eventually(
        lambda: [rank for rank in live_ranks(spool_root()) if rank.status.step_s],
        lambda r: len(r) == 2,
    )
    return ranks


def profiled(spans):
    return sorted(
        (step_of(s), s.attributes["otelprof.rank"]) for s in Spans(spans).named("aten::sin")
    )


def test_capture_takes_the_same_steps_on_the_chosen_ranks(jobs, shipped, receiver):
    ranks = start(jobs)
    first = int(re.search(r"steps (\d+) to", jobs.otelprof("capture").finish().out)[1])
    receiver.wait_for(lambda spans: len(profiled(spans)) == 4)
    assert "is past" in jobs.otelprof("capture", "--at-step", first).finish(2).err
    later = max(rank.status.step for rank in live_ranks(spool_root())) + 60
    jobs.otelprof("capture", spool_root(), "--at-step", later, "--steps", 1, "--ranks", 1).finish()
    receiver.wait_for(lambda spans: len(profiled(spans)) == 5)
    for job in ranks:
        assert job.finish().warnings == [] and "handler" not in job.out
    spans = shipped()
    assert profiled(spans) == [(first, 0), (first, 1), (first + 1, 0), (first + 1, 1), (later, 1)]
    assert spans.steps(0)[first].trace_id == spans.steps(1)[first].trace_id
    assert spans.steps(0)[first].attributes["otelprof.reason"] == "capture"


def test_slow_steps_bring_one_window_in_a_cool_down(jobs, shipped, receiver):
    ranks = start(jobs, 15, 17, capture_after_slow=True, slow_step_ratio=15)
    receiver.wait_for(lambda spans: len(profiled(spans)) == 4)
    for job in ranks:
        job.finish()
    found = profiled(shipped())
    first = found[0][0]
    assert first > 17 and found == [(first, 0), (first, 1), (first + 1, 0), (first + 1, 1)]


def test_with_no_job_it_says_so(jobs):
    assert "no job is running" in jobs.otelprof("capture").finish(2).err
