"""Whatever the receiver does, the job goes on, and every span is delivered, spooled or counted."""

import pytest

from tests.support import sockets
from tests.support.backends import eventually
from tests.support.certificates import Authority
from tests.support.faulty_receiver import (
    GRPC_DROPPED,
    GRPC_RETRIED,
    HTTP_DROPPED,
    HTTP_RETRIED,
    FaultyReceiver,
    Reply,
    needs_token,
    size_limit,
)
from tests.support.jobs import runs, spools
from tests.support.steady import STEADY, distinct, finish, recorded, reported, send_leftovers

STEPS, RANGES = 20, 10
TOTAL = recorded(STEPS, RANGES)
PATIENT = {"shutdown_timeout_s": 120}


@pytest.fixture(params=["grpc", "http"])
def faulty(request):
    with FaultyReceiver(request.param) as receiver:
        yield receiver


def start(jobs, endpoint, *pauses, **settings):
    return jobs.python(STEADY, STEPS, RANGES, 0, *pauses, endpoint=endpoint, **settings)


@pytest.mark.parametrize("fault", ["absent", "never_answer", "drip", "reset"])
def test_with_a_dead_receiver_all_stays_in_the_spool(jobs, faulty, receiver, fault):
    faulty.stop() if fault == "absent" else faulty.break_wire(getattr(sockets, fault))
    job = start(jobs, faulty.endpoint, 0, shutdown_timeout_s=3, OTEL_EXPORTER_OTLP_TIMEOUT=1000)
    job.wait_for("paused")
    shipper = job.shipper()
    job.go_on()
    assert finish(job) < 30
    (warning,) = job.warnings
    assert f"otelprof send {spools()[0]}" in warning
    eventually(lambda: not runs(shipper), timeout_s=60)
    send_leftovers(jobs, receiver)
    assert len(distinct(receiver.spans()).sound()) == len(receiver.spans()) == TOTAL


def test_the_last_line_says_how_much_and_why(jobs, absent):
    job = start(jobs, absent, shutdown_timeout_s=8, OTELPROF_HEADERS="key=value")
    finish(job)
    (warning,) = job.warnings
    assert f"{TOTAL} spans are unsent" in warning and absent.rpartition("/")[2] in warning
    assert f"--endpoint {absent}" in warning and "OTELPROF_HEADERS" in warning


def test_the_command_for_later_names_the_headers_file(jobs, absent, tmp_path):
    (file := tmp_path / "headers").write_text("authorization=Bearer token\n")
    job = start(jobs, absent, headers_file=file, shutdown_timeout_s=0)
    finish(job)
    assert job.warnings[-1].endswith(f"--headers-file {file}")


def test_a_long_outage_loses_nothing(jobs, faulty):
    faulty.stop()
    job = jobs.python(STEADY, 300, RANGES, 0.01, 299, endpoint=faulty.endpoint, **PATIENT)
    job.wait_for("paused")
    faulty.start()
    job.go_on()
    finish(job)
    assert len(distinct(faulty.spans()).sound()) == len(faulty.spans()) == recorded(300, RANGES)
    assert spools() == []


def test_slowness_throttling_and_every_retryable_code_lose_nothing(jobs, faulty):
    retried = GRPC_RETRIED if faulty.protocol == "grpc" else HTTP_RETRIED
    throttled = Reply("RESOURCE_EXHAUSTED", retry_after_s=1)
    faulty.script(throttled, *map(Reply, retried), Reply(delay_s=1))
    finish(start(jobs, faulty.endpoint, **PATIENT))
    assert faulty.calls[1].time_s - faulty.calls[0].time_s >= 1
    assert len(faulty.spans()) == TOTAL and spools() == []


def test_every_final_refusal_and_partial_success_is_counted(jobs, faulty):
    refusals = GRPC_DROPPED if faulty.protocol == "grpc" else HTTP_DROPPED
    # The size limit makes enough requests for each to be refused in its own way.
    answers = iter([*map(Reply, refusals), Reply(rejected=2, message="too old")])
    limit = size_limit(3000)
    faulty.rule = lambda call: next(answers, Reply()) if limit(call).status == "OK" else limit(call)
    job = start(jobs, faulty.endpoint, **PATIENT)
    finish(job)
    assert next(answers, None) is None
    assert reported(job, "sent") == len(faulty.spans()) > 0
    assert reported(job, "sent") + reported(job, "rejected") == TOTAL


def test_a_refused_token_is_said_at_once_and_a_new_one_delivers_all(jobs, faulty, tmp_path):
    (tmp_path / "headers").write_text("authorization=Bearer old-token\n")
    faulty.rule = needs_token("new-token")
    faulty.metrics_rule = lambda call: Reply("UNIMPLEMENTED")
    job = start(jobs, faulty.endpoint, STEPS - 1, headers_file=tmp_path / "headers", **PATIENT)
    job.wait_for("paused")
    job.wait_for("check the credentials")
    (tmp_path / "headers").write_text("authorization=Bearer new-token\n")
    job.go_on()
    finish(job)
    denied, recovered, summary = job.warnings
    assert f"{TOTAL} spans sent" in summary
    assert "old-token" not in denied and "works again" in recovered
    assert len(distinct(faulty.spans()).sound()) == len(faulty.spans()) == TOTAL


@pytest.mark.parametrize("exporter", ["otlp", "console"])
def test_standard_values_that_are_not_understood_stop_nothing(jobs, receiver, exporter):
    bad = {
        "OTEL_METRICS_EXPORTER": "logging",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "10s",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "zstd",
        "OTEL_METRIC_EXPORT_INTERVAL": "1m",
        # The SDK raises for this one when it is imported.
        "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "many",
    }
    job = start(jobs, receiver.http_endpoint, exporter=exporter, **bad, **PATIENT)
    finish(job)
    *ignored, summary = job.warnings
    assert sorted(line.split()[1].partition("=")[0] for line in ignored) == sorted(bad)
    assert f"{TOTAL} spans sent" in summary
    assert len(receiver.spans()) + job.out.count('"span_id"') == TOTAL
    assert receiver.metric_requests


def test_an_endpoint_argument_beats_the_shells_exporters(jobs, receiver):
    program = f"""
        import otelprof
        with otelprof.profile(endpoint={receiver.http_endpoint!r}), otelprof.range("work"):
            pass
    """
    jobs.python(program, exporter="none", OTEL_TRACES_EXPORTER="none", **PATIENT).finish()
    assert "work" in [span.name for span in receiver.spans()]


def test_a_smaller_size_limit_splits_and_loses_nothing(jobs, faulty):
    faulty.rule = size_limit(4000)
    finish(start(jobs, faulty.endpoint, **PATIENT))
    assert len(distinct(faulty.spans()).sound()) == len(faulty.spans()) == TOTAL


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_bad_certificate_keeps_the_spans_until_it_is_trusted(jobs, tmp_path, protocol):
    authority = Authority(tmp_path)
    with FaultyReceiver(protocol, tls=authority.issue("server")) as secure:
        job = start(jobs, secure.endpoint, shutdown_timeout_s=6)
        finish(job)
        assert "certificate" in job.err and secure.calls == []
        trusting = {"endpoint": secure.endpoint, "OTEL_EXPORTER_OTLP_CERTIFICATE": authority.path}
        jobs.otelprof("send", *spools(), **trusting).finish()
    assert len(secure.spans()) == TOTAL


def test_a_redirect_takes_no_headers_to_another_host(jobs):
    with FaultyReceiver("http") as first, FaultyReceiver("http") as other:
        first.rule = lambda call: Reply(307, headers={"Location": other.endpoint})
        job = start(jobs, first.endpoint, headers="x-key=hunter2", shutdown_timeout_s=8)
        finish(job)
    assert first.calls[0].headers["x-key"] == "hunter2"
    assert not any("x-key" in call.headers for call in other.calls)
    accounted = len(other.spans()) + reported(job, "rejected") + reported(job, "are unsent")
    assert accounted == TOTAL


def test_an_sdk_exporter_is_built_by_the_shipper_and_flushed(jobs, tmp_path):
    (tmp_path / "my_exporter.py").write_text(
        "from opentelemetry.sdk.trace.export import ConsoleSpanExporter\n"
        "def make():\n"
        "    return ConsoleSpanExporter(None, open('names', 'w'), lambda span: span.name + '\\n')\n"
    )
    job = jobs.python(STEADY, STEPS, RANGES, 0, exporter="my_exporter:make", **PATIENT)
    finish(job)
    assert len((job.folder / "names").read_text().splitlines()) == TOTAL
