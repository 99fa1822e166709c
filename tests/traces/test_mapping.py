"""Whatever the timeline, mapping gives sound traces within their budget, and loses nothing."""

import random
from collections import Counter

import pytest

from otelprof._core.model import Detail, Lane, Mark, Site, Slice, Step, Timeline
from otelprof._traces.encode import encode_requests
from otelprof._traces.fragments import map_timeline
from tests.support import replay
from tests.support.receiver import spans_in_requests
from tests.support.spans import Spans

START_NS = 1_790_000_000 * 10**9
KINDS = ("range", "op", "launch", "python", "other")


def tangled(chance):
    """Slices that cross, touch and have no length, and causes that are missing or circular."""
    lanes = [Lane(), Lane(), Lane("cuda:0", nests=False)]
    timeline = Timeline()

    def moment():
        return START_NS + chance.randrange(60) * 1000

    for _ in range(chance.randrange(4)):
        start = moment()
        timeline.steps.append(Step(chance.randrange(3), start, start + 15_000, lanes[0]))
    for number in range(chance.randrange(1, 150)):
        lane, start = chance.choice(lanes), moment()
        site = Site(f"s{number}", chance.choice(KINDS) if lane.nests else "kernel", lane)
        links = [chance.randrange(9) if chance.random() < 0.3 else 0 for _ in range(2)]
        detail = Detail((("text", "x" * chance.randrange(300)),)) if chance.random() < 0.2 else None
        end = start + chance.choice((0, 1000, 3000, 40_000))
        timeline.slices.append(Slice(site, start, end, *links, detail))
    timeline.marks = [Mark("m", moment(), chance.choice(lanes)) for _ in range(chance.randrange(9))]
    return timeline


def shipped(timeline, budget):
    placement = replay.place("run", 0, 16, max_trace_bytes=16 * budget)
    fragments = list(map_timeline(timeline, placement))
    for fragment in fragments:
        size = sum(len(r.body) for r in encode_requests(placement.resource, [fragment]))
        assert not budget or fragment.step is None or size <= budget
    requests = encode_requests(placement.resource, fragments, max_request_bytes=5000)
    return Spans(spans_in_requests(requests)).sound()


def total(spans, name):
    return sum(span.attributes.get(f"otelprof.{name}", 0) for span in spans)


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_any_timeline(first_seed):
    for seed in range(first_seed, first_seed + 50):
        chance = random.Random(seed)
        timeline = tangled(chance)
        expected = Counter((s.site.name, s.start_ns, s.end_ns) for s in timeline.slices)
        whole = shipped(timeline, 0)
        own = [s for s in whole if s.attributes["otelprof.kind"] not in ("step", "rank")]
        assert Counter((s.name, s.start_ns, s.end_ns) for s in own) == expected, seed
        assert len(whole.events("m")) == len(timeline.marks), seed
        assert len(whole.named("step")) == len(timeline.steps), seed

        folded = shipped(timeline, chance.randrange(2000, 8000))
        assert len(folded) + total(folded, "folded.count") == len(whole), seed
        assert len(folded.events("m")) + total(folded, "events.dropped") == len(timeline.marks), (
            seed
        )
        for name in ("kernel.count", "kernel.duration_ns", "device.busy_ns"):
            assert total(folded, name) == total(whole, name), seed


def test_ranges_and_collectives_are_the_last_to_fold():
    lane = Lane()
    sites = [
        Site("range", "range", lane),
        Site("allreduce", "op", lane, (("otelprof.collective.name", "allreduce"),)),
        *[Site("op", "op", lane)] * 50,
    ]
    timeline = Timeline(steps=[Step(0, START_NS, START_NS + 10**9, lane)])
    for index, site in enumerate(sites * 5):
        start = START_NS + index * 10**6
        timeline.slices.append(Slice(site, start, start + (900_000 if site.name == "op" else 10)))
    kept = Counter(span.name for span in shipped(timeline, 6000))
    assert kept["range"] == kept["allreduce"] == 5 and 0 < kept["op"] < 50
