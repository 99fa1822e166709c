"""The journal's reader and its checkpoints, under any split of the input."""

import random

import msgspec
import pytest

from otelprof._identity import Identity
from otelprof._journal.assembler import Assembler
from otelprof._journal.lots import Lots
from otelprof._journal.reader import JournalReader, Position
from otelprof._journal.state import State
from otelprof._spool import folder
from otelprof._spool.records import (
    BEGIN,
    END,
    HEAD,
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
    encode_note,
)


def journal_of(chance):
    """Its bytes, and how many ranges it holds."""
    labels = {number: Label(f"range {number}") for number in (1, 2, 3)}
    parts = [encode_note(Defined(labels, [Thread(1, 1, "main")], complete=True), 1)]
    now, count = 1, 0
    for step in range(30):
        parts.append(encode_note(Began(step, 0, 1, 0, ships=True), now := now + 1))
        stack = []
        for _ in range(chance.randrange(20)):
            now += chance.randrange(1, 10**8)
            if stack and chance.random() < 0.5:
                parts.append(HEAD.pack(stack.pop() << TYPE_BITS | END, 1, now))
            else:
                stack.append(chance.choice(list(labels)))
                parts.append(HEAD.pack(stack[-1] << TYPE_BITS | BEGIN, 1, now))
                parts.append(encode_note(Event("mark", 1, (("n", 1.5), ("t", ("a",)))), now))
                count += 1
        parts += (HEAD.pack(label << TYPE_BITS | END, 1, now) for label in reversed(stack))
        parts.append(encode_note(Ended(step), now := now + 1))
    return b"".join([*parts, encode_note(Stopped(), now)]), count


def follow(spool, data, cuts):
    """Read while `data` appears piece by piece, and restart from a checkpoint after each."""
    state, position = State(identified=Identified(Identity(run_id="r"), True)), Position()
    periods = []
    for cut in [*cuts, len(data)]:
        (spool / folder.segment_name(0)).write_bytes(data[:cut].ljust(SEGMENT_BYTES, b"\0"))
        reader, assembler = JournalReader(spool, position), Assembler(state, 1000, None)
        while records := reader.read(job_ended=False):
            assembler.feed(records)
        for lot in Lots(state, 0, lambda *_: None).ready(state.last_ns):
            periods += lot.periods
        stored = msgspec.msgpack.encode((state, position))
        state, position = msgspec.msgpack.decode(stored, type=tuple[State, Position])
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
