"""10,000 forward calls inside the default window, under `otelprof run` and under `python`.

The script itself reports its peak memory, and the longest time that one call took.
"""

import subprocess
import sys

from benchmarks.results import Result, show
from benchmarks.surroundings import surroundings

_SCRIPT = """
import resource, time, torch
layers = [torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU()) for _ in range(12)]
model, x, longest = torch.nn.Sequential(*layers), torch.ones(8, 64), 0.0
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(10):
    model(x).sum().backward()
    for call in [lambda: model(x)] * 10_000 * (step == 5) + [optimizer.step]:
        began = time.perf_counter()
        with torch.no_grad():
            call()
        longest = max(longest, time.perf_counter() - began)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000, longest)
"""


def measure() -> list[Result]:
    with surroundings() as around:
        script = around.folder / "train.py"
        script.write_text(_SCRIPT)
        (plain_mb, _), (ours_mb, pause_s) = (
            map(float, subprocess.check_output([sys.executable, *runner, script]).split())
            for runner in ((), ("-m", "otelprof", "run"))
        )
    return [
        Result("memory added against the promise", ours_mb - plain_mb, 1000, "MB", at_most=1),
        Result("the longest pause against the promise", pause_s, 5, "s", at_most=1),
    ]


if __name__ == "__main__":
    sys.exit(show(measure()))
