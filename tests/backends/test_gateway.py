"""Two gateways before two samplers, as deploy/kubernetes/gateway has them."""

from collections import defaultdict
from contextlib import ExitStack, closing

import pytest

from otelprof._core.model import Detail, Lane, Site, Slice, Step, Timeline
from tests.support import replay
from tests.support.backends import eventually, free_port, gateway, sampler
from tests.support.receiver import RecordingReceiver, assert_sound

RANKS, STEPS = 48, 40
SLOW_STEPS, FAILED_STEPS = range(5), range(5, 10)
SLOW_RANK, FAILED_RANK = 20, 40
SPANS_A_TRACE = 1 + 16 * 2


def timeline_of(rank):
    lane = Lane()
    site = Site("forward", "range", lane)
    timeline = Timeline()
    for number in range(STEPS):
        start = (1_800_000_000 + number) * 10**9
        slow = rank == SLOW_RANK and number in SLOW_STEPS
        detail = Detail((("otelprof.reason", "slow"),)) if slow else None
        timeline.steps.append(Step(number, start, start + 1000, lane, detail=detail))
        failed = rank == FAILED_RANK and number in FAILED_STEPS
        detail = Detail(error="out of memory") if failed else None
        timeline.slices.append(Slice(site, start + 1, start + 500, detail=detail))
    return timeline


def through_the_gateway(folder, percent):
    """What each sampler let through, when half the ranks come after the decision."""
    with ExitStack() as stack:
        backends = [stack.enter_context(RecordingReceiver()) for _ in range(2)]
        samplers = [
            stack.enter_context(sampler(folder / f"sampler{n}", to.grpc_endpoint, percent, "2s"))
            for n, to in enumerate(backends)
        ]
        deliveries = []
        for n in range(2):
            front = gateway(folder / f"gateway{n}", samplers, f"http://127.0.0.1:{free_port()}")
            stack.enter_context(front)
            deliveries.append(stack.enter_context(closing(replay.delivery_to(front.grpc_endpoint))))

        def send(ranks):
            for rank in ranks:
                replay.send(
                    timeline_of(rank), replay.place("run", rank, RANKS), deliveries[rank % 2]
                )

        def decided(each, label=""):
            return each.own_metric("processor_tail_sampling_global_count_traces_sampled", label)

        early = [0, SLOW_RANK, FAILED_RANK, *range(1, RANKS, 2)]
        send(early)
        eventually(lambda: sum(map(decided, samplers)), lambda count: count >= 3 * STEPS)
        send(rank for rank in range(RANKS) if rank not in early)
        counts = [decided(each, 'sampled="true"') * SPANS_A_TRACE for each in samplers]
        assert all(counts)
        return [
            backend.wait_for(lambda spans, count=count: len(spans) >= count)
            for backend, count in zip(backends, counts, strict=True)
        ]


def ranks_by_trace(spans):
    """By (group, step)."""
    ranks = defaultdict(list)
    for span in spans:
        if span.attributes["otelprof.kind"] == "rank":
            rank = span.attributes["otelprof.rank"]
            ranks[rank // 16, span.attributes["otelprof.step"]].append(rank)
    return ranks


@pytest.mark.parametrize("percent", [100, 10])
def test_the_ranks_of_a_step_stay_together(tmp_path, percent):
    kept = []
    for spans in through_the_gateway(tmp_path, percent):
        assert_sound(spans)
        traces = ranks_by_trace(spans)
        for (group, _), ranks in traces.items():
            assert sorted(ranks) == list(range(16 * group, 16 * group + 16))
        assert len(spans) == len(traces) * SPANS_A_TRACE
        kept += traces

    always = {(0, step) for step in range(STEPS)}
    always |= {(SLOW_RANK // 16, step) for step in SLOW_STEPS}
    always |= {(FAILED_RANK // 16, step) for step in FAILED_STEPS}
    assert always <= set(kept)
    by_chance, others = len(kept) - len(always), 3 * STEPS - len(always)
    assert by_chance == others if percent == 100 else 0 < by_chance < others / 4
