import gzip
import random
import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from otelprof._core.errors import InputError
from otelprof._read.nsys.reader import read_nsys
from tests.support.shared import manifest

START = 1_700_000_000 * 10**9
TORCH = "nsys/torch_2gpu_nccl_nvtx.sqlite"
T4 = "nsys/t4_power_iteration_nvtx.sqlite"


def thread(pid, tid):
    return 1 << 48 | pid << 24 | tid


def export(path, nvtx, script=""):
    """`nvtx` rows are `(start, end, eventType, text, globalTid, endGlobalTid, int64Value)`."""
    with closing(sqlite3.connect(path)) as database, database:
        database.executescript(f"""
            CREATE TABLE TARGET_INFO_SESSION_START_TIME (utcEpochNs);
            INSERT INTO TARGET_INFO_SESSION_START_TIME VALUES ({START});
            CREATE TABLE NVTX_EVENTS
                (start, end, eventType, text, globalTid, endGlobalTid, int64Value);
            {script}""")
        database.executemany("INSERT INTO NVTX_EVENTS VALUES (?,?,?,?,?,?,?)", nvtx)
    return path


def kernels_of(timeline):
    return [item for item in timeline.slices if item.site.kind == "kernel"]


@pytest.mark.parametrize(("name", "facts"), manifest("nsys/").items())
def test_figures_equal_the_manifest(traces, name, facts):
    timelines = read_nsys(traces / name)
    kernels = [kernel for timeline in timelines for kernel in kernels_of(timeline)]
    assert [
        {
            "pid": t.origin.pid,
            "device": int(kernels_of(t)[0].site.lane.device[5:]),
            "kernels": len(kernels_of(t)),
        }
        for t in timelines
    ] == facts["kernels_by_process"]
    assert sum(k.end_ns - k.start_ns for k in kernels) == facts["kernel_total_dur_ns"]
    first = facts["session_start_unix_ns"] + facts["first_kernel_start_ns"]
    assert min(kernel.start_ns for kernel in kernels) == first
    collective = [k for k in kernels if "otelprof.collective.name" in dict(k.site.attributes)]
    assert len(collective) == facts["nccl_kernel_count"]
    unlaunched = 0
    for timeline in timelines:
        flows = {item.flow for item in timeline.slices}
        unlaunched += sum(kernel.cause not in flows for kernel in kernels_of(timeline))
        assert (timeline.dropped, timeline.problems) == (0, [])
    assert unlaunched == facts["kernels_without_launch"]
    kinds = Counter(item.site.kind for timeline in timelines for item in timeline.slices)
    assert kinds["range"] + kinds["op"] == facts["nvtx_by_event_type"]["59"]
    for kind, table in (("memcpy", "MEMCPY"), ("memset", "MEMSET"), ("launch", "RUNTIME")):
        assert kinds[kind] == facts["rows"].get(f"CUPTI_ACTIVITY_KIND_{table}", 0)
    models = {dict(k.site.lane.attributes).get("otelprof.device.name") for k in kernels} - {None}
    assert sorted(models) == facts["gpu_names"]


def test_names_lose_what_changes_from_call_to_call(traces):
    slices = read_nsys(traces / TORCH)[0].slices
    kinds = {item.site.name: item.site.kind for item in slices}
    assert not [name for name in kinds if "op_id" in name or name.endswith("_v7000")]
    assert (kinds["aten::empty"], kinds["cudaLaunchKernel"]) == ("op", "launch")
    assert {kind for name, kind in kinds.items() if name.startswith("FSDP::")} == {"range"}
    all_to_all = next(item for item in slices if item.site.name == "AllToAll4D")
    assert {"otelprof.seq", "otelprof.op_id"} <= dict(all_to_all.detail.attributes).keys()


def test_every_kind_of_nvtx_event(tmp_path):
    main, other = thread(7, 7), thread(7, 8)
    rows = [
        (-50, 100, 59, "ProfilerStep#4", main, None, None),
        (10, 20, 59, "pushed", main, None, 42),
        (15, 90, 60, "handed over", main, other, None),
        (30, None, 34, "marked", main, None, None),
        (40, None, 59, "never popped", main, None, None),
        (50, 60, 999, "new kind", main, None, None),
        (0, None, 39, "a thread's name", main, None, None),
        (70, 60, 59, "backwards", main, None, None),
        ("x", 60, 59, "no time", main, None, None),
    ]
    (timeline,) = read_nsys(export(tmp_path / "a b?#.sqlite", rows))
    assert [(s.number, s.start_ns - START, s.end_ns - START) for s in timeline.steps] == [
        (4, -50, 100)
    ]
    assert [
        (
            i.site.name,
            i.site.kind,
            i.site.lane.nests,
            i.end_ns - START,
            i.detail and i.detail.attributes,
        )
        for i in timeline.slices
    ] == [
        ("pushed", "range", True, 20, (("otelprof.args.payload", 42),)),
        ("handed over", "range", False, 90, None),
        ("never popped", "range", True, 100, (("otelprof.unfinished", True),)),
        ("new kind", "other", True, 60, None),
    ]
    assert [(mark.name, mark.time_ns - START) for mark in timeline.marks] == [("marked", 30)]
    assert timeline.dropped == 2 and "2 of its rows" in timeline.problems[0]


def test_a_launcher_is_not_a_rank(tmp_path):
    script = f"""
        CREATE TABLE OSRT_API (start, end, globalTid);
        INSERT INTO OSRT_API VALUES (1, 2, {thread(1, 1)}), (1, 2, {thread(7, 7)});
        CREATE TABLE TARGET_INFO_SYSTEM_ENV (name, value);
        INSERT INTO TARGET_INFO_SYSTEM_ENV
            VALUES ('DeviceEnvironment', 'LOCAL_RANK=1;RANK=9;WORLD_SIZE=16');"""
    rows = [(0, 5, 59, "a", thread(7, 7), None, None)]
    (timeline,) = read_nsys(export(tmp_path / "x", rows, script))
    assert [item.site.name for item in timeline.slices] == ["a", "OSRT_API"]
    assert (timeline.origin.rank, timeline.origin.world_size) == (9, 16)
    assert "left out" in timeline.problems[0]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_nothing_is_written_beside_the_input(tmp_path, pack):
    rows = [(0, 5, 59, "a", thread(7, 7), None, None)]
    path = export(tmp_path / "x", rows)
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA journal_mode = WAL")
    path.write_bytes(content := pack(path.read_bytes()))
    changed = tmp_path.stat().st_mtime_ns
    assert len(read_nsys(path)[0].slices) == 1
    assert (path.read_bytes(), tmp_path.stat().st_mtime_ns) == (content, changed)


def test_a_file_cut_short_gives_the_rows_that_are_left(traces, tmp_path):
    data = (traces / TORCH).read_bytes()
    (tmp_path / "x").write_bytes(data[: len(data) * 3 // 4])
    timelines = read_nsys(tmp_path / "x")
    assert sum(len(kernels_of(timeline)) for timeline in timelines) == 4010
    assert any("NVTX_EVENTS is damaged or cut short" in p for p in timelines[0].problems)


def test_foreign_and_empty_databases_are_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "shop")) as database:
        database.executescript("CREATE TABLE orders (id); CREATE VIEW NVTX_EVENTS AS SELECT 1")
    with pytest.raises(InputError, match=r"shop: .*not an Nsight Systems export"):
        read_nsys(tmp_path / "shop")
    with pytest.raises(InputError, match=r"empty: .*no NVTX"):
        read_nsys(export(tmp_path / "empty", []))


def test_random_damage_gives_sound_slices_or_one_line(traces, tmp_path):
    original, chance, read = (traces / T4).read_bytes(), random.Random(0), 0
    for _ in range(15):
        data = bytearray(original)
        for _ in range(chance.choice([10, 300])):
            data[chance.randrange(len(data))] = chance.randrange(256)
        (tmp_path / "x").write_bytes(data)
        try:
            timelines = read_nsys(tmp_path / "x")
        except InputError as error:
            assert "\n" not in str(error)
        else:
            read += 1
            assert all(i.site.name and i.start_ns <= i.end_ns for t in timelines for i in t.slices)
    assert read > 5
