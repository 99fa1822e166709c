"""SDK exporters, the console, `none` and the JSON lines file."""

import json
import subprocess
import sys
import threading
import types

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from otelprof._core.errors import UsageError
from otelprof._core.request import Request
from otelprof._otlp.exporter import Exporter, ExportResult
from otelprof._otlp.transports.json_file import FileTransport
from tests.support.delivery import Retries, deliver, exporter_to
from tests.support.receiver import spans_in_file, spans_in_requests
from tests.support.requests import make_message, make_request

REQUEST = make_request(3)


def rich_request():
    message = make_message(4, resources=2)
    span = message.resource_spans[0].scope_spans[0].spans[1]
    span.name = 'é "quoted"\n'
    span.status.code, span.status.message = 2, "ValueError: no"
    span.attributes.add(key="shapes").value.array_value.values.add().string_value = "[2,3]"
    span.attributes.add(key="ratio").value.double_value = 0.25
    span.attributes.add(key="zero").value.int_value = 0
    span.events.add(name="loaded", time_unix_nano=5).attributes.add(
        key="ok"
    ).value.bool_value = True
    span.links.add(trace_id=b"\x01" * 16, span_id=b"\x02" * 8)
    return Request(message.SerializeToString(), 4)


@pytest.fixture
def plugin(monkeypatch):
    module = types.ModuleType("plugin")
    monkeypatch.setitem(sys.modules, "plugin", module)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return module


def test_an_sdk_exporter_gets_whole_spans_and_is_shut_down(plugin):
    exporter = InMemorySpanExporter()
    plugin.make = lambda: exporter
    assert deliver(rich_request(), exporter="plugin:make").sent == 4
    again = Request(encode_spans(exporter.get_finished_spans()).SerializeToString(), 4)
    assert spans_in_requests([again]) == spans_in_requests([rich_request()])
    assert exporter.export([]) is SpanExportResult.FAILURE


def test_a_failed_batch_is_kept_and_earlier_ones_are_not_repeated(plugin):
    batches = []

    def export(spans):
        batches.append(len(spans))
        return SpanExportResult.FAILURE if len(batches) == 2 else SpanExportResult.SUCCESS

    plugin.make = lambda: types.SimpleNamespace(export=export)
    result = deliver(make_request(2000), exporter="plugin:make")
    assert (batches, result.sent, result.unsent.spans) == ([500, 500], 500, 1500)
    assert "FAILURE" in result.problem


@pytest.mark.parametrize(
    ("factory", "why"),
    [
        (None, "could not be imported: AttributeError"),
        (lambda: 1 / 0, "could not be built: ZeroDivisionError"),
        (lambda: sys.exit(3), "could not be built: SystemExit"),
        (lambda: 5, "returned int, not a SpanExporter"),
        (lambda: types.SimpleNamespace(export=lambda spans: {}["x"]), "raised: KeyError"),
    ],
)
def test_a_broken_exporter_keeps_the_data_and_says_why(plugin, factory, why):
    if factory:
        plugin.make = factory
    result = deliver(REQUEST, exporter="plugin:make")
    assert result.unsent == REQUEST
    assert "plugin:make" in result.problem and why in result.problem


def test_a_slow_exporter_is_waited_for_and_not_called_twice(plugin):
    release, calls = threading.Event(), []
    plugin.make = lambda: types.SimpleNamespace(export=lambda s: calls.append(release.wait(60)))
    with exporter_to(exporter="plugin:make", TIMEOUT=100) as exporter:
        assert "has not returned" in exporter.deliver(REQUEST, Retries(1)).problem
        release.set()
        assert exporter.deliver(REQUEST, Retries(100)).sent == 3
    assert calls == [True]


def test_console_and_none(capsys):
    assert deliver(make_request(1), exporter="console").sent == 1
    assert json.loads(capsys.readouterr().out)["name"] == "span 0"
    assert deliver(REQUEST, exporter="none") == ExportResult(3, 0, None, None)
    assert not capsys.readouterr().out


def test_the_file_is_otlp_json_lines(tmp_path):
    path = tmp_path / "out.jsonl"
    path.write_text("old\n")
    exporter = Exporter(FileTransport(path))
    assert [exporter.deliver(r, Retries()).sent for r in (rich_request(), REQUEST)] == [4, 3]
    assert exporter.deliver(Request(b"\xff", 2), Retries()).rejected == 2
    exporter.close()
    assert spans_in_file(path) == spans_in_requests([rich_request(), REQUEST])
    first, _ = map(json.loads, path.read_text().splitlines())
    span = first["resourceSpans"][0]["scopeSpans"][0]["spans"][1]
    assert (span["traceId"], span["parentSpanId"]) == ("ab" * 16, "0000000000000001")
    assert (span["kind"], span["status"]["code"]) == (1, 2)
    assert span["startTimeUnixNano"] == "1700000000000000001"
    assert span["attributes"][-1] == {"key": "zero", "value": {"intValue": "0"}}
    assert span["links"] == [{"traceId": "01" * 16, "spanId": "02" * 8}]


def test_a_file_that_cannot_be_made_is_a_usage_error(tmp_path):
    with pytest.raises(UsageError, match="No such file"):
        FileTransport(tmp_path / "missing" / "out.jsonl")


def test_a_full_disk_keeps_the_data_and_leaves_whole_lines(tmp_path):
    path = tmp_path / "out.jsonl"
    program = f"""
import resource
from otelprof._otlp.exporter import Exporter, Request
from otelprof._otlp.transports.json_file import FileTransport
resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))
exporter = Exporter(FileTransport({str(path)!r}))
request = Request({REQUEST.body!r}, 3)
assert exporter.deliver(request, lambda *_: False).sent == 3
assert exporter.deliver(request, lambda *_: False).unsent == request
"""
    subprocess.run([sys.executable, "-B", "-c", program], check=True)
    assert len(spans_in_file(path)) == 3
