"""A step that is long because of a checkpoint is not slow."""

import pytest

from otelprof._core.identity import Identity
from otelprof._ship.journal.assembler import Assembler
from otelprof._ship.journal.shipments import ShipmentQueue
from otelprof._spool.pending import JournalState
from otelprof._spool.records import Began, Ended, Identified, Interval, Label

MS = 10**6


@pytest.mark.parametrize(
    ("world_size", "before_ms", "inside_ms", "other_ms", "reasons"),
    [
        (1, 0, 900, 0, ["checkpoint"]),
        (1, 0, 900, 900, ["slow"]),
        (1, 900, 0, 0, []),
        (2, 900, 0, 0, ["checkpoint"]),
    ],
)
def test_why_a_long_step_ships(world_size, before_ms, inside_ms, other_ms, reasons):
    who = Identified(Identity(run_id="r", world_size=world_size), True)
    state, records, now = JournalState(identified=who), [], 1

    def period(number, saving_ms, rest_ms):
        nonlocal now
        records.append((Began(number, 0, 1, 0), 0, now))
        now += saving_ms * MS
        records.append((Interval(Label("save", "other", "checkpoint"), 1, saving_ms * MS), 0, now))
        now += rest_ms * MS
        records.append((Ended(number), 0, now))

    for number in range(20):
        period(None, before_ms * (number == 15), 0)
        period(number, inside_ms * (number == 15), 100 + other_ms * (number == 15))
    Assembler(state, 10, lambda *loss: None).feed(records)
    shipped = [one.periods[0] for one in ShipmentQueue(state, 1.5).ready(now, hurry=True)]
    assert [(one.number, one.reason) for one in shipped] == [(15, why) for why in reasons]
