"""Kineto traces of any size, made by repeating a real one with fresh times, ids and steps."""

import gzip
import re
import subprocess
import sys
from pathlib import Path

_GPU_TRACE = "shared/traces/kineto/a100_ddp_rank0of2_collective_args.json.gz"
_NUMBER = re.compile(
    r'("ts": |"(?:External id|correlation|Sequence number|Ev Idx|Record function id|id)": '
    r"|ProfilerStep#)(\d+)"
)
_RECORDING = """
import sys
from torch.profiler import profile, schedule
from benchmarks import models

step = getattr(models, sys.argv[1])()
save = lambda prof: prof.export_chrome_trace(sys.argv[2])
plan = schedule(wait=1, warmup=1, active=3)
with profile(schedule=plan, record_shapes=True, on_trace_ready=save) as prof:
    for _ in range(5):
        step()
        prof.step()
"""


def cpu_trace(model: str, folder: Path) -> str:
    """Three steps of one of `models`, with shapes, recorded now."""
    path = folder / "recorded.json"
    command = [sys.executable, "-c", _RECORDING, model, path]
    subprocess.run(command, check=True, capture_output=True)
    return path.read_text()


def gpu_trace() -> str | None:
    """Three steps of DDP on an A100, if the shared traces are beside the checkout."""
    path = Path(__file__).resolve().parents[2] / _GPU_TRACE
    return gzip.decompress(path.read_bytes()).decode() if path.exists() else None


def tile(trace: str, path: Path, size: int) -> Path:
    """Write a trace of at least `size` bytes before compression, gzipped if `path` says so."""
    start = trace.index("[", trace.index('"traceEvents"')) + 1
    end = start + re.search(r"\}\s*\]\s*,\s*\"\w+\"\s*:", trace[start:]).start() + 1
    pieces = _NUMBER.split(trace[start:end])
    labels, numbers = pieces[1::3], [int(number) for number in pieces[2::3]]
    times = [number for label, number in zip(labels, numbers, strict=True) if label == '"ts": ']
    special = {'"ts": ': max(times) - min(times) + 1000, "ProfilerStep#": 3}
    strides = [special.get(label, 1_000_000) for label in labels]

    with gzip.open(path, "wt", 1) if path.suffix == ".gz" else path.open("w") as file:
        written = file.write(trace[:end])
        while written < size:
            numbers = [number + stride for number, stride in zip(numbers, strides, strict=True)]
            pieces[2::3] = map(str, numbers)
            written += file.write("," + "".join(pieces))
        file.write(trace[end:])
    return path
