"""`send` and `watch` remove a spool only once it is delivered, and `--out` keeps what it has."""

import gzip
import json
import os
import signal

import pytest

from otelprof._cli.main import main
from otelprof._otlp.transports.json_file import FileTransport
from tests.support.backends import eventually
from tests.support.faulty_receiver import FaultyReceiver, Reply, needs_token
from tests.support.jobs import spool_root, spools
from tests.support.receiver import spans_in_file
from tests.support.sending import event, small_trace
from tests.support.spans import Spans
from tests.support.steady import STEADY, finish, recorded

TOTAL = recorded(40, 200)
NOWHERE = [("OTEL_TRACES_EXPORTER", "none"), ("OTELPROF_EXPORTER", "none")]


@pytest.fixture
def spool(jobs):
    finish(jobs.python(STEADY, 40, 200, 0, shipper="external", shutdown_timeout_s=0))
    return spools()[0]


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "spans.jsonl"


def write(out, *arguments):
    return main(["send", *map(str, arguments), "--out", str(out)])


@pytest.fixture
def interrupt(monkeypatch):
    """Ctrl-C comes once the second request is in the file, and before anyone has noted that."""
    calls, real = [], FileTransport.send

    def send(self, request):
        calls.append(real(self, request))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return calls[-1]

    monkeypatch.setattr(FileTransport, "send", send)


@pytest.mark.parametrize("cut", [0, 1, 5000])
def test_an_interrupted_spool_carries_on_in_the_same_file(spool, out, interrupt, cut):
    assert write(out, spool) == 130
    os.truncate(out, out.stat().st_size - cut)
    assert write(out, spool) == 0
    assert len(Spans(spans_in_file(out)).sound()) == TOTAL and spools() == []
    assert write(out, spool) == 2 and len(spans_in_file(out)) == TOTAL


def test_an_interrupted_shift_carries_on_with_the_same_times(file_of, out, interrupt):
    more = [event("op", 600 + number / 100, 0.005) for number in range(20_000)]
    arguments = file_of(small_trace(*more)), "--shift-to-now", "--max-trace-bytes", 0
    assert [write(out, *arguments) for _ in range(2)] == [130, 0]
    assert len(Spans(spans_in_file(out)).sound()) == 20_007 and os.listdir(out.parent) == [out.name]


def test_other_inputs_are_added_and_the_same_ones_are_not(file_of, out, capsys):
    paths = [file_of(small_trace(offset_us=10**9 * n), f"{n}.json") for n in range(2)]
    assert [write(out, path) for path in (*paths, *paths)] == [0] * 4
    assert len(Spans(spans_in_file(out)).sound()) == 14
    assert capsys.readouterr().err.count("7 of the spans were in") == 2


@pytest.mark.parametrize(
    "recast", [gzip.compress, lambda line: json.dumps(json.loads(line), indent=1).encode()]
)
def test_spans_in_another_form_are_not_replaced(file_of, out, recast):
    write(out, path := file_of(small_trace()))
    out.write_bytes(content := recast(out.read_bytes()))
    assert write(out, path) == 2 and out.read_bytes() == content


@pytest.mark.parametrize(
    "variable", [*NOWHERE, ("OTELPROF_EXPORTER", "console"), ("OTEL_SDK_DISABLED", "true")]
)
def test_the_endpoint_flag_wins(spool, send, monkeypatch, variable):
    monkeypatch.setenv(*variable)
    assert len(send(spool)) == TOTAL and spools() == []


def test_the_endpoint_flag_wins_in_watch(spool, jobs, receiver):
    jobs.otelprof("watch", spool_root(), "--endpoint", receiver.http_endpoint, **dict(NOWHERE))
    eventually(lambda: not spools())
    assert len(receiver.spans()) == TOTAL


@pytest.mark.parametrize("variable", NOWHERE)
def test_with_nowhere_to_send_nothing_is_removed(spool, file_of, monkeypatch, capsys, variable):
    monkeypatch.setenv(*variable)
    files, profile = os.listdir(spool), str(file_of(small_trace()))
    assert main(["send", str(spool)]) == main(["send", profile]) == 1
    assert main(["send", str(spool), "--exporter", "none"]) == 1
    assert main(["send", profile, "--exporter", "none"]) == 0
    assert main(["watch", str(spool_root())]) == 2
    said = capsys.readouterr()
    assert "Sent" not in said.out and f"{variable[0]} is none" in said.err
    assert write(os.devnull, spool) == 1
    assert os.listdir(spool) == files and os.listdir(spool_root()) == [spool.name]


@pytest.mark.parametrize("command", ["send", "watch"])
def test_a_refused_token_keeps_the_spool_until_its_file_is_mended(spool, jobs, tmp_path, command):
    (file := tmp_path / "headers").write_text("authorization=Bearer old-token\n")
    with FaultyReceiver("http") as faulty:
        faulty.rule = needs_token("new-token")
        flags = "--endpoint", faulty.endpoint, "--headers-file", file
        process = jobs.otelprof(command, spool if command == "send" else spool_root(), *flags)
        process.wait_for(f"check the credentials in {file}")
        assert spools() == [spool] and not faulty.spans()
        file.write_text("authorization=Bearer new-token\n")
        eventually(lambda: not spools())
        assert len(Spans(faulty.spans()).sound()) == TOTAL


def test_rejected_requests_stay_for_another_try(spool, jobs, send, capsys):
    with FaultyReceiver("http") as faulty:
        faulty.script(Reply(400), Reply(), Reply(500))
        assert main(["send", str(spool), "--endpoint", faulty.endpoint]) == 1
        rest = TOTAL - len(faulty.spans())
        said = capsys.readouterr()
        assert f"{rest:,} rejected." in said.out and f"{spool} stays" in said.err
        faulty.rule = lambda call: Reply(400)
        watcher = jobs.otelprof("watch", spool_root(), "--endpoint", faulty.endpoint)
        watcher.wait_for(f"stays: {rest:,} spans were rejected")
        watcher.process.send_signal(signal.SIGTERM)
        watcher.finish(1)
    assert len(Spans(send(spool) + faulty.spans()).sound()) == TOTAL and spools() == []
