"""NVTX ranges, with or without CUDA: `python examples/nvtx_ranges.py`."""

import otelprof
from otelprof import nvtx

with otelprof.profile() as prof:
    for _ in range(3):
        upload = nvtx.range_start("upload")  # Any thread may end this one.
        nvtx.rangePushA("forward")
        nvtx.markA("half way")
        nvtx.rangePop()
        nvtx.range_end(upload)
        prof.step()
