import gzip
import json
import re
import sqlite3
from contextlib import closing

import pytest

from otelprof._cli.main import main
from otelprof._core.errors import InputError
from otelprof._read import limits
from otelprof._read.profiles import read_profile
from tests.support import oversized
from tests.support.sending import event, small_trace, text_of
from tests.support.simulated import Job


def assert_refused(capsys, name, path):
    command, _, cause = oversized.CASES[name]
    assert main([command, str(path), *["--exporter", "none"] * (command == "send")]) == 2
    out, err = capsys.readouterr()
    assert out == "" and re.fullmatch(
        f"otelprof: {path}: it passes the limit of .*{cause}.*\n", err
    )


@pytest.mark.parametrize("name", oversized.CASES)
def test_a_small_file_that_holds_too_much_is_refused(capsys, tmp_path, name):
    size = 2_000_000 if name.startswith(("XPlane", "pprof")) else 30_000_000
    assert_refused(capsys, name, oversized.write(name, tmp_path / "small.gz", size))


@pytest.mark.parametrize("name", ["empty spans", "damaged lines", "empty events", "XPlane events"])
def test_so_is_the_same_file_uncompressed(capsys, tmp_path, name):
    assert_refused(capsys, name, oversized.write(name, tmp_path / "plain", 10_000_000, bytes))


def test_a_database_has_a_limit_on_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(limits.EVENTS, "per_compressed_byte", 0)
    with closing(sqlite3.connect(tmp_path / "big.sqlite")) as database, database:
        database.execute("CREATE TABLE StringIds (id, value)")
        database.executemany("INSERT INTO StringIds VALUES (?, '')", zip(range(110_000)))
    with pytest.raises(InputError, match="limit of 100,000 events"):
        read_profile(tmp_path / "big.sqlite")


def test_one_event_with_too_many_values_costs_only_itself(tmp_path):
    large, too_large = (event(f"{n}x", 130, 5, items=list(range(n))) for n in (200_000, 400_000))
    (path := tmp_path / "trace.json").write_text(json.dumps(small_trace(too_large, large)))
    (timeline,) = read_profile(path)
    assert {"200000x", "aten::relu"} < {item.site.name for item in timeline.slices}
    assert timeline.dropped == 1 and "300,000 values" in timeline.problems[0]


def test_the_fields_after_the_events_are_no_part_of_the_last(tmp_path):
    trace = small_trace() | {"samples": list(range(400_000)), "mine": 1}
    (path := tmp_path / "trace.json").write_text(json.dumps(trace))
    (timeline,) = read_profile(path)
    assert (len(timeline.slices), timeline.problems) == (5, [])
    assert ("mine", 1) in timeline.attributes


def test_a_long_and_regular_profile_is_read(tmp_path):
    events = (event("a", 10 * n, 5, n=n // 3) for n in range(150_000))
    path = tmp_path / "trace.json.gz"
    path.write_bytes(gzip.compress(text_of(small_trace(*events), indent=None), 6))
    assert len(read_profile(path)[0].slices) == 150_005


def test_the_spans_of_a_long_run_are_read(tmp_path, capsys):
    Job(steps=1800).write(path := tmp_path / "run.jsonl")
    assert path.read_bytes().count(b"{") > limits.OTLP_OBJECTS.in_any_file
    assert main(["report", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["runs"][0]["steps"] == 1800
