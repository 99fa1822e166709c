"""The journal's reader and its checkpoints, under any split of the input."""

import random

import msgspec
import pytest

from otelprof._core.identity import Identity
from otelprof._ship.journal import outside
from otelprof._ship.journal.assembler import Assembler
from otelprof._ship.journal.shipments import ShipmentQueue
from otelprof._spool import folder
from otelprof._spool.pending import JournalState
from otelprof._spool.reader import JournalReader, Position
from otelprof._spool.records import (
    BEGIN,
    END,
    HEAD,
    NEXT_STEP,
    SEGMENT_BYTES,
    TYPE_BITS,
    Began,
    Defined,
    Ended,
    Event,
    Identified,
    Label,
    Stopped,
    Thread,
)
from otelprof._spool.writer import note_record


def journal_of(chance):
    """Its bytes, and how many ranges it holds."""
    labels = {number: Label(f"range {number}") for number in (1, 2, 3)}
    parts = [note_record(Defined(labels, [Thread(1, 1, "main")], complete=True), 1)]
    now, count = 1, 0
    for step in range(30):
        parts.append(note_record(Began(step, 0, 1, 0, ships=True), now := now + 1))
        stack = []
        for _ in range(chance.randrange(20)):
            now += chance.randrange(1, 10**8)
            if stack and chance.random() < 0.5:
                parts.append(HEAD.pack(stack.pop() << TYPE_BITS | END, 1, now))
            else:
                stack.append(chance.choice(list(labels)))
                parts.append(HEAD.pack(stack[-1] << TYPE_BITS | BEGIN, 1, now))
                parts.append(note_record(Event("mark", 1, (("n", 1.5), ("t", ("a",)))), now))
                count += 1
        parts += (HEAD.pack(label << TYPE_BITS | END, 1, now) for label in reversed(stack))
        parts.append(note_record(Ended(step), now := now + 1))
    return b"".join([*parts, note_record(Stopped(), now)]), count


def follow(spool, data, cuts):
    """Read while `data` appears piece by piece, and restart from a checkpoint after each."""
    state, position = JournalState(identified=Identified(Identity(run_id="r"), True)), Position()
    periods = []
    for cut in [*cuts, len(data)]:
        (spool / folder.segment_name(0)).write_bytes(data[:cut].ljust(SEGMENT_BYTES, b"\0"))
        reader, assembler = JournalReader(spool, position), Assembler(state, 1000, None)
        while records := reader.read(job_ended=False):
            assembler.feed(records)
        for shipment in ShipmentQueue(state, 0, lambda *_: None).ready(state.last_ns):
            periods += shipment.periods
        stored = msgspec.msgpack.encode((state, position))
        state, position = msgspec.msgpack.decode(stored, type=tuple[JournalState, Position])
    return periods


@pytest.mark.parametrize("seed", range(5))
def test_half_written_records_and_restarts_change_nothing(tmp_path, seed):
    chance = random.Random(seed)
    data, ranges = journal_of(chance)
    at_once = follow(tmp_path, data, [])
    assert [period.number for period in at_once] == list(range(30))
    assert sum(len(period.ranges) for period in at_once) == ranges
    # A copy into the mapping goes a word at a time at least.
    cuts = sorted(chance.sample(range(0, len(data), 8), 40))
    assert follow(tmp_path, data, cuts) == at_once


def test_a_phase_that_was_never_ended_ends_with_its_step():
    state = JournalState(identified=Identified(Identity(run_id="r"), True))
    labels = {1: Label("phase: forward", "other", "forward"), 2: Label("epoch")}
    threads = [Thread(1, 1, "main"), Thread(2, 2, "saver")]
    begins = [(label << TYPE_BITS | BEGIN, lane, 20) for label, lane in ((1, 1), (2, 1), (1, 2))]
    notes = [(Defined(labels, threads), 0, 1), (Began(0, 0, 1, 0), 0, 10)]
    Assembler(state, 1000, None).feed([*notes, *begins, (NEXT_STEP, 0, 50)])
    (phase,) = state.settling[0].ranges
    assert (phase.label, phase.start_ns, phase.end_ns) == (labels[1], 20, 50)
    assert dict(phase.attributes) == {"otelprof.unfinished": True}
    still_open = {lane: [item.label for item in stack] for lane, stack in state.open_ranges.items()}
    assert still_open == {1: [labels[2]], 2: [labels[1]]}


STEPLESS = """
    import sys, time, otelprof
    with otelprof.profile(phases=False):
        for number in range(int(sys.argv[1])):
            with otelprof.range("work"):
                pass
        with otelprof.range("long"):
            time.sleep(0.3)
        try:
            with otelprof.range("failed"):
                raise ValueError
        except ValueError:
            pass
"""


@pytest.mark.parametrize("ranges", [15_000, 200_000])
def test_a_job_with_no_steps_folds_and_counts_past_its_burst(jobs, shipped, ranges):
    jobs.python(STEPLESS, ranges).finish()
    spans = shipped()
    folded = sum(span.attributes.get("otelprof.folded.count", 0) for span in spans)
    assert len(spans.of_kind("range")) + folded == ranges + 2
    assert spans.named("long") and spans.named("failed")
    assert folded == 0 if ranges < outside.BURST else len(spans) < 2 * outside.BURST


def test_work_outside_steps_ships_at_its_rate_for_as_long_as_it_goes_on():
    state = JournalState(identified=Identified(Identity(run_id="r"), True))
    assembler, shipments = Assembler(state, 1000, None), ShipmentQueue(state, 0, lambda *_: None)
    assembler.feed([(Defined({1: Label("work")}, []), 0, 1), (Began(None, 0, 1, 0, True), 0, 1)])
    periods = []
    for second in range(1, 301):
        now = second * 10**9
        for at in range(now, now + 500):
            assembler.feed([(1 << TYPE_BITS | BEGIN, 1, at), (1 << TYPE_BITS | END, 1, at)])
            assembler.feed([(Event("mark", 1), 0, at)])
        periods += (shipment.periods[0] for shipment in shipments.ready(now))
    assembler.job_stopped()
    periods += (shipment.periods[0] for shipment in shipments.ready(now))
    ranges, events = sum(len(p.ranges) for p in periods), sum(len(p.events) for p in periods)
    assert ranges + sum(period.folded_count for period in periods) == 150_000
    assert events + sum(period.events_dropped for period in periods) == 150_000
    allowed = outside.BURST + 300 * outside.PER_SECOND
    assert 0.9 * allowed < ranges <= allowed and events <= allowed
