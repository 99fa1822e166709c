"""Any series of calls leaves the journal with the steps that a plain model expects."""

import random

import pytest

import otelprof
from otelprof._hooks.inventory import SessionHooks
from otelprof._record.session import Session
from tests.record.test_idle_steps import read
from tests.support.jobs import spools


class Opener:
    pass


@pytest.mark.parametrize("seed", range(20))
def test_random_calls(seed):
    chance, opener = random.Random(seed), Opener()
    plan = otelprof.schedule(wait=chance.randrange(30), warmup=1, active=2)
    options = {"shipper": "external", "shutdown_timeout_s": 0, "phases": False}
    session = Session(plan, options, SessionHooks())
    paused, numbered, number, is_open, expected = seed % 2 == 0, False, 0, False, []
    session.start(paused=paused)
    calls = ["step"] * 40 + ["pause", "resume", "end_step"] * 4
    for at in range(300):
        call = chance.choice(calls + ["begin_step"] * 9 * (at > 200))
        if call == "begin_step":
            given = chance.randrange(500)
            assert session.begin_step(given, opener) != is_open
            number, numbered, is_open = number if is_open else given, True, True
            continue
        getattr(session, call)()
        if call == "end_step" and is_open:
            expected.append(number)
            is_open = False
        elif call == "step" and not numbered:
            expected.append(number)
            number += 1
        assert session.step_num == number
    session.stop()
    (spool,) = spools()
    found = [period.number for period in read(spool)[0] if period.number is not None]
    assert found == expected + [number] * is_open
