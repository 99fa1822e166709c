"""`otelprof send` in this process, and small profiles to give it."""

import json

from otelprof._cli.main import main
from tests.support.receiver import spans_in_requests
from tests.support.spans import Spans

EPOCH_US = 1_790_000_000_000_000


class Sent(Spans):
    """The spans that arrived, with the command's exit code and output."""


def send(receiver, capsys, *arguments):
    before = len(receiver.requests)
    code = main(["send", *map(str, arguments), "--endpoint", receiver.http_endpoint])
    sent = Sent(spans_in_requests(receiver.requests[before:]))
    sent.code, (sent.out, sent.err) = code, capsys.readouterr()
    return sent


def event(name, start_us, length_us, cat="cpu_op", tid=1, **args):
    place = {"pid": 0 if cat == "kernel" else 100, "tid": tid}
    times = {"ts": EPOCH_US + start_us, "dur": length_us}
    return {"ph": "X", "cat": cat, "name": name, **place, **times, "args": args}


def small_trace(*more, rank=0, offset_us=0):
    """One step with a range, two operators, a launch and its kernel."""
    events = [
        event("ProfilerStep#4", 0, 1000, "user_annotation"),
        event("forward", 10, 500, "user_annotation"),
        event("aten::mm", 20, 100, **{"Input Dims": [[2, 3]], "Input type": ["float"]}),
        event("cudaLaunchKernel", 30, 10, "cuda_runtime", correlation=9),
        event("gemm", 1200, 70, "kernel", tid=7, correlation=9, device=0, stream=7),
        *more,
        event("aten::relu", 200, 50),
    ]
    events = [item | {"ts": item["ts"] + offset_us} if offset_us else item for item in events]
    job = {"rank": rank, "world_size": 2, "backend": "nccl"}
    return {"schemaVersion": 1, "distributedInfo": job, "traceEvents": events}


def text_of(trace, **layout):
    return json.dumps(trace, **{"indent": 1, **layout}).encode()
