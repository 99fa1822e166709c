"""A made-up synchronous job, whose faults and times are known exactly."""

import hashlib
import json
import random

from otelprof._core import attributes as names
from otelprof._core.identity import Identity
from otelprof._core.model import Detail, Lane, Site, Slice, Step, StepSpans
from otelprof._report.load import join_ranks
from otelprof._traces.step_records import RankMeter

MS = 1_000_000
EPOCH_NS = 1_790_000_000 * 10**9
USUAL_MS = {"data": 2, "forward": 30, "backward": 55, "collective": 5, "optimizer": 8}
LANE = Lane(attributes=((names.THREAD_ID, 7), (names.THREAD_NAME, "MainThread")))


def span(name, start_ms, end_ms, kind="range", lane=LANE, attributes=(), **links):
    site = Site(name, kind, lane, tuple(dict(attributes).items()))
    return Slice(site, round(start_ms * MS), round(end_ms * MS), **links)


def step_of(start_ms, end_ms, number=1, attributes=(), error=None):
    detail = Detail(tuple(dict(attributes).items()), error=error)
    return Step(number, round(start_ms * MS), round(end_ms * MS), LANE, detail=detail)


def on(rank, /, when=lambda step: True, **extra_ms):
    """A fault: so many more milliseconds in these phases, on one rank or, with None, on all."""
    return lambda at_rank, step: extra_ms if rank in (None, at_rank) and when(step) else {}


class Job:
    """Ranks work, meet in a collective after backward, and then run the optimizer.

    Each host's clock is off by up to an hour. With `marks_wait` false the wait is part of
    backward, as in a job that has only its own ranges.
    """

    def __init__(
        self, *faults, ranks=4, steps=30, first=10, noise=0.03, seed=0, marks_wait=True, size=None
    ):
        chance = random.Random(seed)
        self.ranks = ranks
        self.roles = {}
        self.steps = {rank: [] for rank in range(ranks)}
        skews = [chance.uniform(-3.6e6, 3.6e6) + EPOCH_NS // MS for _ in range(ranks)]
        offsets = [round(skew) * MS for skew in skews]
        clocks = [0.0] * ranks
        for number in range(first, first + steps):
            plans = [self._plan(rank, number, faults, noise, chance) for rank in range(ranks)]
            met = max(
                clock + sum(ms for part, ms in plan.items() if part != "optimizer")
                for clock, plan in zip(clocks, plans, strict=True)
            )
            for rank, plan in enumerate(plans):
                start = now = clocks[rank]
                slices = []
                wait, update = "collective", plan.pop("optimizer")
                del plan[wait]
                for part, ms in plan.items():
                    slices.append(span(part, now, now := now + ms))
                if marks_wait:
                    slices.append(span("all_reduce", now, met))
                else:
                    slices[-1].end_ns = round(met * MS)
                slices.append(span("optimizer", met, met + update))
                clocks[rank] = met + update
                stated = {names.BATCH_ELEMENTS: size(rank, number)} if size else {}
                step = step_of(start, clocks[rank], number, stated)
                for item in (step, *slices):
                    item.start_ns += offsets[rank]
                    item.end_ns += offsets[rank]
                self.steps[rank].append((step, slices))

    @staticmethod
    def _plan(rank, number, faults, noise, chance):
        plan = {part: ms * chance.lognormvariate(0, noise) for part, ms in USUAL_MS.items()}
        for fault in faults:
            for part, ms in fault(rank, number).items():
                plan = {**plan, part: plan[part] + ms} if part in plan else {part: ms, **plan}
        return plan

    def state(self, attributes, when=lambda number: True):
        """Put these attributes on the `rank` spans."""
        for step, _ in (pair for steps in self.steps.values() for pair in steps):
            if when(step.number):
                step.detail.attributes += tuple(attributes.items())
        return self

    def run(self):
        ranks = []
        for rank, steps in self.steps.items():
            who = Identity(run_id="", rank=rank, world_size=self.ranks, role=self.roles.get(rank))
            ranks.append((who, None, meter := RankMeter()))
            for step, slices in steps:
                meter.add(StepSpans(step, slices))
        return join_ranks("simulated", ranks)

    def documents(self, run_id="simulated", pid=100, host="node{}"):
        """One OTLP JSON document for each rank, written without otelprof's encoder."""
        for rank, steps in self.steps.items():
            spans = []
            for step, slices in steps:
                trace = _hex(16, run_id, pid, step.number, rank // 16)
                root = _hex(8, trace, rank, step.start_ns, step.end_ns)
                shared = {names.RANK: rank, names.STEP: step.number, **dict(LANE.attributes)}
                stated = {**shared, names.KIND: "rank"}
                spans.append(_otlp_span(f"rank {rank}", step, trace, root, "", stated))
                for at, piece in enumerate(slices):
                    site = piece.site
                    stated = {**shared, names.KIND: site.kind, **dict(site.attributes)}
                    spans.append(
                        _otlp_span(site.name, piece, trace, _hex(8, root, at), root, stated)
                    )
            resource = {
                names.RUN_ID: run_id,
                names.RANK: rank,
                names.WORLD_SIZE: self.ranks,
                "host.name": host.format(rank // 8),
                "process.pid": pid + rank,
                **({names.ROLE: self.roles[rank]} if rank in self.roles else {}),
            }
            batch = {"resource": {"attributes": _pairs(resource)}, "scopeSpans": [{"spans": spans}]}
            yield {"resourceSpans": [batch]}

    def write(self, path, **identity):
        with open(path, "a") as file:
            file.writelines(json.dumps(item) + "\n" for item in self.documents(**identity))
        return str(path)


def _hex(length, *parts):
    return hashlib.blake2b(repr(parts).encode(), digest_size=length).hexdigest()


def _otlp_span(name, item, trace_id, span_id, parent_id, attributes):
    detail = item.detail or Detail()
    return {
        "name": name,
        "traceId": trace_id,
        "spanId": span_id,
        "parentSpanId": parent_id,
        "startTimeUnixNano": str(item.start_ns),
        "endTimeUnixNano": str(item.end_ns),
        "attributes": _pairs({**attributes, **dict(detail.attributes)}),
        "status": {"code": 2, "message": detail.error} if detail.error else {},
    }


def _pairs(attributes):
    return [{"key": key, "value": _any(value)} for key, value in attributes.items()]


def _any(value):
    if isinstance(value, tuple):
        return {"arrayValue": {"values": list(map(_any, value))}}
    if isinstance(value, bool):
        return {"boolValue": value}
    return {"intValue": str(value)} if isinstance(value, int) else {"stringValue": value}
