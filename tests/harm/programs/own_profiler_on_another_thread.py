"""The job's own profiler starts on one thread while our window is open on another."""

from concurrent.futures import ThreadPoolExecutor

import torch
from tiny import Training


def profiled():
    with torch.profiler.profile() as prof:
        torch.ones(2, 2) @ torch.ones(2, 2)
    return sum(event.name == "aten::mm" for event in prof.events())


print(profiled())
with ThreadPoolExecutor(1) as pool:
    Training().run(lambda: pool.submit(profiled).result())
