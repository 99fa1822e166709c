import io
import sys
import time

import pytest

from otelprof._cli.main import main
from tests.support.jobs import spools
from tests.support.receiver import spans_in_file
from tests.support.sending import EPOCH_US, event, small_trace, text_of
from tests.support.spans import step_of
from tests.support.steady import STEADY, finish


def test_a_late_kernel_belongs_to_the_step_that_launched_it(send, file_of):
    spans = send(file_of(small_trace())).sound()
    kernel = spans.one("gemm")
    assert spans.above(kernel) == ["cudaLaunchKernel", "aten::mm", "forward", "rank 0", "step"]
    assert (kernel.start_ns, step_of(kernel)) == ((EPOCH_US + 1200) * 1000, 4)
    assert kernel.attributes["otelprof.input.shapes"] == ["[2,3]"]
    assert (kernel.attributes["otelprof.device"], kernel.attributes["otelprof.stream"]) == (
        "cuda:0",
        7,
    )


def test_nesting_by_rounding_frames_and_streams(send, file_of):
    more = (
        event("overhangs", 110, 11),
        event("frame.py(1): crosses", 5, 150, "python_function"),
        event("overlaps", 1250, 70, "kernel", tid=7, device=0, stream=7),
        event("aten::add, seq = 12, op_id = 3", 300, 5, "user_annotation"),
        event("novel", 400, 5, "category_of_the_future", knob=[1, 2]),
    )
    spans = send(file_of(small_trace(*more))).sound()
    assert spans.above(spans.one("overhangs"))[0] == "aten::mm"
    assert "forward" in spans.above(spans.one("aten::mm"))
    assert "forward" in spans.above(spans.one("aten::relu"))
    assert spans.above(spans.one("overlaps")) == ["rank 0"]
    assert spans.one("aten::add").attributes["otelprof.seq"] == 12
    novel = spans.one("novel").attributes
    assert (novel["otelprof.kind"], novel["otelprof.args.knob"]) == ("other", [1, 2])


def test_device_times_are_unions(send, file_of):
    def kernel(name, start, length, stream):
        return event(name, start, length, "kernel", tid=stream, device=0, stream=stream)

    work = (
        kernel("a", 100, 200, 1),
        kernel("b", 200, 200, 2),
        kernel("ncclKernel_AllReduce", 350, 150, 3),
    )
    trace = {"traceEvents": [event("ProfilerStep#1", 0, 1000, "user_annotation"), *work]}
    found = send(file_of(trace)).steps()[1].attributes
    parts = ("busy", "idle", "compute", "communication", "exposed_communication")
    assert [found[f"otelprof.device.{part}_ns"] // 1000 for part in parts] == [
        400,
        600,
        300,
        150,
        100,
    ]
    assert found["otelprof.kernel.duration_ns"] == 550_000


@pytest.mark.parametrize(
    ("written", "base"),
    [("1790000000000123.457", 0), ("123.457", EPOCH_US * 1000), ("1790000000000123.4570", 0)],
)
def test_times_are_exact(send, file_of, written, base):
    trace = {"traceEvents": [event("op", 0, 0.003) | {"ts": "TS"}]}
    trace |= {"baseTimeNanoseconds": base} if base else {}
    span = send(file_of(text_of(trace).replace(b'"TS"', written.encode()))).one("op")
    assert (span.start_ns, span.end_ns) == (1790000000000123457, 1790000000000123460)


def test_a_chrome_trace_with_pairs_instants_async_and_a_step_range(send, file_of):
    def edge(phase, name, at, **more):
        return {"ph": phase, "name": name, "ts": at, "pid": 1, "tid": 1, **more}

    events = [edge("b", "fetch", 12, id=5, cat="net"), edge("e", "fetch", 18, id=5, cat="net")]
    for at in (10, 110):
        events += [edge("B", "iter", at), edge("i", "tick", at + 5), edge("E", "iter", at + 50)]
    path = file_of(events)
    spans = send(path, "--step-range", "iter").sound()
    assert [span.end_ns - span.start_ns for span in spans.steps().values()] == [50_000] * 2
    assert spans.steps_with("fetch") == [0] and len(spans.events("tick")) == 2
    assert max(span.end_ns for span in spans) == path.stat().st_mtime_ns


def test_an_end_finds_its_begin_with_no_category_or_from_another_process(send, file_of):
    def edge(phase, at, pid=1, **more):
        return {"ph": phase, "ts": EPOCH_US + at, "pid": pid, "tid": 1, **more}

    call = {"name": "call", "cat": "rpc", "id2": {"global": "0x1"}}
    events = [edge("b", 1, **call), edge("e", 8, pid=2, **call)]
    events += [edge("B", 10, name="first", cat="kernel"), edge("E", 20)]
    events += [edge("B", 20, name="second", cat="kernel"), edge("E", 50)]
    spans = send(file_of(events)).sound()
    found = map(spans.one, ("call", "first", "second"))
    assert [span.end_ns - span.start_ns for span in found] == [7000, 10_000, 30_000]
    assert spans.one("first").attributes["otelprof.device"] == "cuda:1"
    assert "dropped" not in spans.out


def test_ranks_join_runs_stay_apart_and_all_move_alike(send, file_of, tmp_path):
    for run, offset_us in (("monday", 0), ("tuesday", 86_400 * 10**6)):
        for rank in range(2):
            file_of(small_trace(rank=rank, offset_us=offset_us + 7 * rank), f"{run}/{rank}.json")
    spans = send(tmp_path).sound()
    assert len(spans.named("step")) == 2 and len(spans.of_kind("rank")) == 4
    moved = send(tmp_path / "monday", "--shift-to-now", "--run-id", "mine").sound()
    assert moved.one("rank 1").start_ns - moved.one("rank 0").start_ns == 7000
    assert abs(moved.one("step").start_ns - time.time_ns()) < 120e9 and moved.err == ""
    assert moved.one("step").resource["otelprof.run.id"] == "mine"


def test_the_lowest_rank_among_the_files_writes_the_root(send, file_of):
    assert send(file_of(small_trace(rank=1))).sound().one("step").attributes["otelprof.rank"] == 1


def test_an_xplane_is_preferred_to_the_json_beside_it(send, tmp_path):
    import jax

    with jax.profiler.trace(tmp_path), jax.profiler.TraceAnnotation("mine"):
        pass
    assert len(send(tmp_path).sound().named("mine")) == 1
    (copy,) = tmp_path.rglob("*.trace.json.gz")
    assert len(send(copy).sound().named("mine")) == 1


def test_out_writes_what_would_be_sent_and_spares_inputs(send, file_of, tmp_path):
    path = file_of(small_trace())
    assert main(["send", str(path), "--out", str(tmp_path / "out.jsonl")]) == 0
    assert spans_in_file(tmp_path / "out.jsonl") == send(path)
    assert main(["send", str(path), "--out", str(path)]) == 2
    assert path.read_bytes() == text_of(small_trace())


def test_no_receiver_is_exit_code_1(file_of, absent, capsys):
    arguments = [str(file_of(small_trace())), "--endpoint", absent, "--retry-timeout-s", "0"]
    assert main(["send", *arguments]) == 1
    assert "7 spans not sent" in capsys.readouterr().err


@pytest.mark.parametrize("content", [text_of(small_trace(rank=1)), b'{"schemaVersion": 1, "de'])
def test_out_takes_its_own_output_but_no_profile(file_of, tmp_path, content):
    path, other = file_of(small_trace()), file_of(content, "b.trace.json")
    assert main(["send", "--out", str(other), str(path)]) == 2
    assert other.read_bytes() == content
    for _ in range(2):
        assert main(["send", str(path), "--out", str(tmp_path / "out.trace.json")]) == 0


def test_out_is_not_removed_with_a_spool(jobs, capsys):
    finish(jobs.python(STEADY, 12, 2, 0, shipper="external", shutdown_timeout_s=0))
    (spool,) = spools()
    assert main(["send", str(spool), "--out", str(spool / "out.jsonl")]) == 2
    assert "inside a spool" in capsys.readouterr().err and spools() == [spool]


def test_an_empty_path_is_not_the_current_folder(send, file_of, monkeypatch):
    monkeypatch.chdir(file_of(small_trace()).parent)
    spans = send("")
    assert (spans.code, spans) == (2, []) and "empty PATH" in spans.err


def test_a_name_that_the_output_cannot_encode_is_escaped(file_of, tmp_path, monkeypatch):
    path = file_of(small_trace(), "é日.json")
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert main(["send", str(path), "--out", str(tmp_path / "out.jsonl")]) == 0
    assert b"\xe9\\u65e5.json" in out.buffer.getvalue()


def test_out_to_standard_output_by_another_name_holds_only_spans(file_of, capfd):
    assert main(["send", str(file_of(small_trace())), "--out", "/dev/fd/1"]) == 0
    assert "Sent 7 spans" in capfd.readouterr().err
