"""An uneven scatter, on GPUs if there are any: `python examples/scatter_gather.py`."""

import torch

import otelprof.torch

devices = list(range(torch.cuda.device_count())) or [-1, -1]
with otelprof.torch.profile() as prof:
    shards = otelprof.torch.scatter({"tokens": torch.ones(5, 128)}, devices)
    if torch.cuda.is_available():  # torch gathers only from GPUs.
        otelprof.torch.gather(shards, "cpu")
    prof.step()
