"""The default timeouts, on a clock that the test moves."""

import time

import pytest

import otelprof
from otelprof._core.settings import Settings
from otelprof._record.annotations import phase_range
from otelprof._record.shipper_process import ShipperProcess
from otelprof._ship.follower import claim
from tests.support.jobs import spools
from tests.support.receiver import spans_in_requests


@pytest.fixture
def clock(monkeypatch):
    """Seconds that are added to the real clock."""
    real, ahead = time.monotonic, [0]
    monkeypatch.setattr(time, "monotonic", lambda: real() + ahead[0])
    return ahead


@pytest.mark.parametrize(
    ("steps", "inside", "timeout_s"),
    [
        (0, otelprof.range("first"), 600),
        (9, otelprof.range("usual"), 30),
        (9, phase_range("compile"), 600),
    ],
)
def test_the_default_timeout(clock, steps, inside, timeout_s):
    never = otelprof.schedule(wait=1000, warmup=0, active=1)
    with otelprof.profile(schedule=never, shipper="external", shutdown_timeout_s=0) as prof:
        for _ in range(steps):
            prof.step()
        with inside:
            follower, began = claim(*spools()), clock[0]
            while (request := follower.outbox.take()) is None and clock[0] - began < 2000:
                follower.poll()
                clock[0] += 1
            follower.release()
    assert timeout_s - 5 <= clock[0] - began <= timeout_s + 5
    assert "stall" in {span.name for span in spans_in_requests([request])}


def test_a_shipper_that_keeps_ending_is_started_ever_less_often(clock, tmp_path, monkeypatch):
    starts = []
    monkeypatch.setattr(ShipperProcess, "_start", lambda self: starts.append(clock[0]))
    shipper = ShipperProcess(tmp_path, Settings(), prints=False)
    for _ in range(7200):
        shipper.keep_running()
        clock[0] += 0.5
    assert 60 <= len(starts) <= 75
