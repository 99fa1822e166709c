"""Steps, ranges and marks with no framework: `python examples/ranges.py`."""

import time

import otelprof


@otelprof.range("simulate")
def simulate() -> None:
    time.sleep(0.01)
    otelprof.mark("converged", attributes={"iterations": 12})


with otelprof.profile(service_name="solver"):
    for epoch in range(100, 103):
        with otelprof.step_range(epoch):
            simulate()
