"""Profiles that are met one at a time, and the records that `watch` keeps of them."""

import json
from collections import Counter

import pytest

from otelprof._core.model import Origin
from otelprof._core.settings import Settings
from otelprof._ship.profiles import history as history
from otelprof._ship.profiles.sent_files import DONE, SentFiles
from otelprof._traces import runs
from otelprof._traces.runs import Outline, group_runs

SECOND = 10**9
SHAPES = {
    "windows": lambda n: profile(n, step=n, start_s=n),
    "ranks": lambda n: profile(n, rank=n, pid=n),
    "runs": lambda n: profile(n, start_s=10 * n, pid=n),
}


def profile(number, step=0, rank=0, start_s=0, pid=1):
    times = (start_s * SECOND, start_s * SECOND + 1000)
    origin = Origin(rank, 4096, "host", pid)
    return Outline(f"/job/{number}.json", 0, f"{number:016x}", origin, *times, ((step, 0),), 1)


def place(item, records):
    (placement,) = history.place_next_profile([item], Settings(), records, records)
    return placement.identity.run_id, placement.identity.rank, placement.writes_root


@pytest.mark.parametrize(("shape", "run_count"), [("windows", 1), ("ranks", 1), ("runs", 600)])
def test_a_late_file_takes_no_more_work_than_an_early_one(tmp_path, monkeypatch, shape, run_count):
    calls = Counter()

    def count_calls(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.update([name]) or real(*args))

    for owner, name in (
        (runs.ProfileGroup, "distance"),
        (runs.ProfileGroup, "_add"),
        (runs, "_overlap"),
    ):
        count_calls(owner, name)
    items, work, places = [SHAPES[shape](n) for n in range(600)], [], []
    for item in items:
        calls.clear()
        places.append(place(item, tmp_path))
        work.append(calls.total())
    assert work[-1] == work[100] > 0
    assert [placed[:2] for placed in places] == [(i.run_id, i.rank) for i in group_runs(items)]
    assert len({placed[0] for placed in places}) == run_count


def test_many_runs_find_their_ranks_in_any_order(tmp_path):
    first = [place(profile(n, start_s=100 * n, pid=n), tmp_path) for n in range(200)]
    second = [place(profile(1000 + n, rank=1, start_s=100 * n), tmp_path) for n in range(200)]
    assert second == [(run_id, 1, frozenset()) for run_id, _, _ in first]


def test_watchers_that_take_turns_agree(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "_REMEMBERED", 4)
    memories, places = [{}, {}], []
    for rank in range(16):
        monkeypatch.setattr(history, "_histories", memories[rank % 3 == 0])
        places.append(place(profile(rank, rank=rank, pid=rank), tmp_path))
    assert [placed[:2] for placed in places] == [(places[0][0], rank) for rank in range(16)]
    monkeypatch.setattr(history, "_histories", {})
    assert place(profile(15, rank=15, pid=15), tmp_path) == places[15]


def test_a_file_that_is_written_again_keeps_its_rank(tmp_path):
    later = Outline("/job/0.json", 0, "other", profile(0).origin, SECOND, 2 * SECOND, ((1, 0),), 1)
    assert place(profile(0), tmp_path)[:2] == place(later, tmp_path)[:2]


def test_the_list_of_sent_files_grows_by_lines_and_survives_a_torn_one(tmp_path):
    record = tmp_path / ".otelprof-sent.json"
    record.write_text(before := json.dumps({"old.json": [1, 2, DONE]}) + '\n{"torn')
    SentFiles(tmp_path).note(tmp_path / "new.json", (3, 4), 2)
    assert record.read_text().startswith(before)
    sent = SentFiles(tmp_path)
    for _ in range(2000):
        sent.note(tmp_path / "retried.json", (5, 6), DONE)
    sent.tidy([])
    sent = SentFiles(tmp_path)
    asked = (("old.json", (1, 2)), ("new.json", (3, 4)), ("old.json", (1, 9)))
    assert [sent.attempts(tmp_path / name, version) for name, version in asked] == [DONE, 2, 0]
    assert record.stat().st_size < 200
