"""Retries, throttling, partial success and size limits, over both protocols."""

import email.utils
import gzip
import random
import select
import socket
import subprocess
import sys
import time

import pytest

from otelprof._core.request import Request
from otelprof._otlp.exporter import MAX_DELAY_S, MAX_THROTTLE_S, Exporter, ExportResult
from otelprof._otlp.transports.outcome import Accepted, Refused, Retry, TooLarge
from tests.support.delivery import Retries, deliver, exporter_to
from tests.support.faulty_receiver import (
    GRPC_DENIED,
    GRPC_DROPPED,
    GRPC_RETRIED,
    HTTP_DENIED,
    HTTP_DROPPED,
    HTTP_RETRIED,
    FaultyReceiver,
    Reply,
    retry_info,
    size_limit,
)
from tests.support.receiver import assert_sound, spans_in_requests
from tests.support.requests import make_message, make_request
from tests.support.sockets import TcpServer, answer_http2, drip, never_answer, reset

REQUEST = make_request(10)
ALL_SENT = ExportResult(10, 0, None, None)


@pytest.fixture(params=["grpc", "http"])
def faulty(request):
    with FaultyReceiver(request.param) as receiver:
        yield receiver


grpc_only = pytest.mark.parametrize("faulty", ["grpc"], indirect=True)
http_only = pytest.mark.parametrize("faulty", ["http"], indirect=True)


@pytest.mark.parametrize("compression", ["none", "gzip", "deflate"])
def test_bytes_and_headers_arrive_unchanged(faulty, compression):
    headers = {"X-Scope-OrgID": "a b,c=d"}
    assert deliver(REQUEST, faulty.endpoint, headers=headers, COMPRESSION=compression) == ALL_SENT
    [call] = faulty.calls
    assert call.body == REQUEST.body
    assert call.headers["x-scope-orgid"] == "a b,c=d"
    assert call.headers["user-agent"].startswith("otelprof/")


@pytest.mark.parametrize("compression", ["gzip", "deflate"])
def test_compression_shrinks_what_is_on_the_wire(faulty, compression):
    request = make_request(10, padding=lambda _: 10_000)
    sizes = []

    def count(sock):
        with socket.create_connection(("127.0.0.1", faulty.port)) as upstream:
            other = {sock: upstream, upstream: sock}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                sizes.append(len(data))
                other[ready].sendall(data)

    with TcpServer(count) as meter:
        endpoint = faulty.endpoint.replace(str(faulty.port), str(meter.port))
        assert deliver(request, endpoint, COMPRESSION=compression) == ALL_SENT
    assert sum(sizes) < len(request.body) / 10


def _fates(faulty, statuses):
    fates = {}
    with exporter_to(faulty.endpoint) as exporter:
        for status in statuses:
            faulty.script(Reply(status, "because"))
            result = exporter.deliver(REQUEST, Retries())
            assert str(status) in result.problem and "because" in result.problem
            assert (result.unsent, result.rejected) in ((REQUEST, 0), (None, 10))
            fates[status] = result
    return {status for status, result in fates.items() if result.unsent}


@grpc_only
def test_each_grpc_code_is_kept_or_dropped(faulty):
    kept = GRPC_RETRIED + GRPC_DENIED
    assert _fates(faulty, kept + GRPC_DROPPED) == set(kept)


@http_only
def test_each_http_status_is_kept_or_dropped(faulty):
    kept = HTTP_RETRIED + HTTP_DENIED
    assert _fates(faulty, kept + HTTP_DROPPED) == set(kept)


def test_a_denied_request_is_retried_slowly(faulty):
    denied = GRPC_DENIED if faulty.protocol == "grpc" else HTTP_DENIED
    faulty.script(*map(Reply, denied))
    retries = Retries(len(denied))
    assert deliver(REQUEST, faulty.endpoint, retries) == ALL_SENT
    assert [delay >= MAX_DELAY_S / 2 for delay in retries.delays] == [True] * len(denied)


@pytest.mark.parametrize(
    ("status", "advice"),
    [
        *((status, f"answered HTTP {status}") for status in HTTP_RETRIED),
        (401, "check the credentials"),
        (403, "check the credentials"),
        (404, "this port and path"),
        (407, "user and password"),
        (302, "passes gRPC on"),
        (400, "passes gRPC on"),
        (200, "does not speak OTLP"),
    ],
)
def test_a_proxys_status_on_a_grpc_call_keeps_the_spans(status, advice):
    with TcpServer(answer_http2(lambda size: status, [])) as proxy:
        result = deliver(REQUEST, f"http://127.0.0.1:{proxy.port}")
    assert result.unsent == REQUEST and advice in result.problem


def test_a_proxys_413_on_a_grpc_call_splits_the_request():
    request, arrived = make_request(100), []
    with TcpServer(answer_http2(lambda size: 413 if size > 2000 else None, arrived)) as proxy:
        assert deliver(request, f"http://127.0.0.1:{proxy.port}") == ExportResult(
            100, 0, None, None
        )
    assert spans_in_requests([Request(b"".join(arrived), 100)]) == spans_in_requests([request])


def test_what_was_refused_for_its_credentials_or_path_is_kept(faulty):
    wrong_path = "UNIMPLEMENTED" if faulty.protocol == "grpc" else 404
    faulty.script(Reply("UNAUTHENTICATED"), Reply(wrong_path), Reply("INVALID_ARGUMENT"))
    with exporter_to(faulty.endpoint) as exporter:
        results = [exporter.deliver(REQUEST, Retries()) for _ in range(3)]
    assert [(r.unsent, r.rejected) for r in results] == [(REQUEST, 0), (REQUEST, 0), (None, 10)]
    assert len(faulty.calls) == 3


def test_backoff_grows_is_jittered_and_capped_and_starts_again(faulty):
    faulty.script(*[Reply("UNAVAILABLE")] * 12, Reply(), Reply("UNAVAILABLE"))
    first, second = Retries(99), Retries(99)
    with exporter_to(faulty.endpoint) as exporter:
        assert exporter.deliver(REQUEST, first) == exporter.deliver(REQUEST, second) == ALL_SENT
    assert first.delays[:6] == sorted(first.delays[:6]) and first.delays[0] <= 0.1
    assert all(MAX_DELAY_S / 2 <= delay <= MAX_DELAY_S for delay in first.delays[6:])
    assert len(set(first.delays)) == 12
    assert second.delays[0] <= 0.1


def test_jitter_ignores_the_global_seed():
    delays = set()
    for _ in range(2):
        random.seed(0)
        retries = Retries()
        deliver(REQUEST, exporter="no_such_module:make", retries=retries)
        delays.add(retries.delays[0])
    assert len(delays) == 2


@pytest.mark.parametrize("status", ["RESOURCE_EXHAUSTED", "UNAVAILABLE"])
def test_throttling_is_obeyed_within_a_bound(faulty, status):
    faulty.script(*(Reply(status, retry_after_s=seconds) for seconds in (7, 10**8, 0)))
    retries = Retries(3)
    assert deliver(REQUEST, faulty.endpoint, retries) == ALL_SENT
    asked, absurd, zero = retries.delays
    assert 7 <= asked <= 8.4 and absurd == MAX_THROTTLE_S and 0 < zero < 1


@grpc_only
def test_retry_info_may_come_in_its_own_trailer(faulty):
    trailer = {"google.rpc.retryinfo-bin": retry_info(3).SerializeToString()}
    faulty.script(Reply("RESOURCE_EXHAUSTED", headers=trailer))
    retries = Retries(1)
    assert deliver(REQUEST, faulty.endpoint, retries) == ALL_SENT
    assert 3 <= retries.delays[0] <= 3.6


@http_only
def test_retry_after_may_be_a_date_or_nonsense(faulty):
    values = ["soon", "nan", "-5", "Sun, 06 Nov 1994 08:49:37 GMT"]
    values.append(email.utils.formatdate(time.time() + 40, usegmt=True))
    faulty.script(*(Reply(429, headers={"Retry-After": value}) for value in values))
    retries = Retries(5)
    assert deliver(REQUEST, faulty.endpoint, retries) == ALL_SENT
    assert all(0 < delay < 1 for delay in retries.delays[:4]) and 20 < retries.delays[4] <= 48


@pytest.mark.parametrize(("claimed", "rejected"), [(3, 3), (0, 0), (99, 10)])
def test_partial_success_is_counted_and_never_retried(faulty, claimed, rejected):
    faulty.script(Reply(rejected=claimed, message="too old"))
    result = deliver(REQUEST, faulty.endpoint, Retries(5))
    assert (result.rejected, result.unsent, len(faulty.calls)) == (rejected, None, 1)
    assert "too old" in result.problem


@http_only
def test_partial_success_may_be_json_or_compressed(faulty):
    body = b'{"partialSuccess": {"rejectedSpans": "4"}}'
    as_json = {"Content-Type": "application/json; charset=utf-8"}
    faulty.script(
        Reply(body=body, headers=as_json),
        Reply(body=gzip.compress(body), headers=as_json | {"Content-Encoding": "gzip"}),
    )
    assert [deliver(REQUEST, faulty.endpoint).rejected for _ in range(2)] == [4, 4]


@pytest.mark.parametrize("body", [b"\xff\xff\xff", b"\xff" * (5 << 20)], ids=["garbled", "huge"])
def test_an_unreadable_success_is_a_success(faulty, body):
    faulty.script(Reply(body=body))
    assert deliver(REQUEST, faulty.endpoint).sent == 10
    assert len(faulty.calls) == 1


def test_too_large_is_split_in_order_and_the_size_is_remembered(faulty):
    request = make_request(200, resources=3)
    faulty.rule = size_limit(3000)
    with exporter_to(faulty.endpoint) as exporter:
        assert exporter.deliver(request, Retries()) == ExportResult(200, 0, None, None)
        assert faulty.spans() == spans_in_requests([request])
        faulty.calls.clear()
        assert exporter.deliver(request, Retries()).sent == 200
    assert max(len(call.body) for call in faulty.calls) <= 3000


@grpc_only
def test_the_usual_grpc_size_limit(faulty):
    request = make_request(100, padding=lambda _: 60_000)
    assert deliver(request, faulty.endpoint, COMPRESSION="gzip").sent == 100
    assert faulty.spans() == spans_in_requests([request])


def test_a_request_too_large_to_arrive_in_time_is_split(faulty):
    request = make_request(40, padding=lambda _: 10_000)
    faulty.rule = lambda call: Reply("UNAVAILABLE", delay_s=3) if len(call.body) > 3e5 else Reply()
    assert deliver(request, faulty.endpoint, Retries(20), TIMEOUT=1000).sent == 40
    assert {span.name for span in faulty.spans()} == {f"span {index}" for index in range(40)}


def test_a_huge_span_loses_only_its_bulk(faulty):
    faulty.rule = size_limit(20_000)
    with exporter_to(faulty.endpoint) as exporter:
        result = exporter.deliver(make_request(100, padding=lambda i: 50_000 * (i == 0)), Retries())
        assert result.sent == 100 and "large attributes" in result.problem
        assert len(faulty.calls) <= 15
        assert_sound(faulty.spans())
        assert faulty.spans()[0].attributes == {"otelprof.step": 7}
        faulty.calls.clear()
        exporter.deliver(make_request(100), Retries())
    assert len(faulty.calls) == 1


def test_a_span_that_can_never_fit_is_the_only_loss(faulty):
    message = make_message(64, resources=64)
    message.resource_spans[40].resource.attributes.add(key="big").value.string_value = "x" * 50_000
    faulty.rule = size_limit(20_000)
    result = deliver(Request(message.SerializeToString(), 64), faulty.endpoint)
    assert (result.sent, result.rejected) == (63, 1)


def test_a_receiver_that_calls_everything_too_large_is_not_flooded(faulty):
    faulty.rule = size_limit(0)
    with exporter_to(faulty.endpoint) as exporter:
        assert exporter.deliver(make_request(5000), Retries()).rejected == 5000
        assert len(faulty.calls) < 40
        faulty.rule = size_limit(1 << 20)
        exporter.deliver(make_request(5000), Retries())
    assert [request.spans for request in faulty.requests] == [5000]


def test_a_limit_learnt_from_a_passing_fault_wears_off(faulty):
    faulty.script(Reply("RESOURCE_EXHAUSTED"))
    with exporter_to(faulty.endpoint) as exporter:
        for _ in range(70):
            exporter.deliver(REQUEST, Retries())
    assert (faulty.requests[0].spans, faulty.requests[-1].spans) == (5, 10)


def test_413_sent_before_the_body_was_read():
    def refuse(sock):
        sock.recv(1000)
        sock.sendall(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n")

    with TcpServer(refuse) as server:
        request = make_request(1, padding=lambda _: 20_000_000)
        result = deliver(request, f"http://127.0.0.1:{server.port}/v1/traces")
    assert result.rejected == 1 and "413" in result.problem


@pytest.mark.parametrize("seed", range(40))
def test_every_span_is_accounted_for_once_under_random_faults(seed):
    chance = random.Random(seed)
    arrived, refused = [], []

    class Moody:
        def send(self, request):
            outcome = chance.choice(
                [Accepted(), Accepted(), Retry("x"), TooLarge("x"), Refused("x")]
            )
            spans = spans_in_requests([request])
            assert len(spans) == request.spans
            if isinstance(outcome, Accepted):
                arrived.extend(spans)
            return outcome

    exporter = Exporter(Moody(), max_spans=16)
    request = make_request(chance.randint(1, 200), resources=chance.randint(1, 5))
    expected, sent, unsent = spans_in_requests([request]), 0, request
    while unsent:
        result = exporter.deliver(unsent, lambda *_: chance.random() < 0.5)
        sent, unsent = sent + result.sent, result.unsent
        refused.append(result.rejected)
    assert (sent, sent + sum(refused)) == (len(arrived), request.spans)
    assert arrived == [span for span in expected if span in arrived]


@pytest.mark.parametrize("fault", [never_answer, drip, reset, "absent"])
def test_a_broken_wire_keeps_the_data_and_the_next_attempt_recovers(faulty, fault):
    request = make_request(10, padding=lambda _: 100_000)
    with exporter_to(faulty.endpoint, TIMEOUT=2000) as exporter:
        assert exporter.deliver(REQUEST, Retries(5)) == ALL_SENT
        faulty.stop() if fault == "absent" else faulty.break_wire(fault)
        result = exporter.deliver(request, Retries(0 if fault in (drip, never_answer) else 8))
        assert (result.sent, result.unsent) == (0, request)
        assert faulty.endpoint in result.problem
        faulty.break_wire(None)
        faulty.start()
        assert exporter.deliver(result.unsent, Retries(1)) == ALL_SENT


@pytest.mark.parametrize("framing", [b"Content-Length: 99999999", b"Connection: close"])
def test_a_success_whose_body_never_ends_stops_at_the_deadline(framing):
    head = b"HTTP/1.1 200 OK\r\n" + framing + b"\r\n\r\n"
    with TcpServer(lambda sock: drip(sock, head)) as server:
        assert (
            deliver(REQUEST, f"http://127.0.0.1:{server.port}/v1/traces", TIMEOUT=1000).sent == 10
        )


def test_one_connection_serves_many_requests(faulty):
    with exporter_to(faulty.endpoint) as exporter:
        for _ in range(5):
            assert exporter.deliver(REQUEST, Retries()) == ALL_SENT
    assert faulty.wire.connections == 1


@http_only
def test_a_connection_closed_while_idle_is_no_failure(faulty):
    with exporter_to(faulty.endpoint) as exporter:
        for _ in range(3):
            assert exporter.deliver(REQUEST, Retries()) == ALL_SENT
            faulty.wire.cut()


def test_a_receivers_words_are_short_printable_and_hold_no_secret(faulty):
    echo = "bad token s3cr3t-token for hunter2 \x1b[2J\n" + "long " * 500
    faulty.script(Reply("UNAUTHENTICATED", echo))
    endpoint = faulty.endpoint.replace("//", "//me:hunter2@")
    problem = deliver(REQUEST, endpoint, HEADERS="X-Key=Bearer%20s3cr3t-token").problem
    assert "bad token *** for ***" in problem and "OTEL_EXPORTER_OTLP_HEADERS" in problem
    assert problem.isprintable() and len(problem) < 600
    assert faulty.calls[0].headers["authorization"] == "Basic bWU6aHVudGVyMg=="


@http_only
def test_http_loads_neither_grpc_nor_the_sdk(faulty):
    program = f"""
import sys
from otelprof._core.destination import resolve_destination
from otelprof._core.settings import Settings
destination = resolve_destination(Settings(endpoint={faulty.endpoint!r}))
assert not {{"grpc", "google.protobuf", "opentelemetry", "ssl", "asyncio"}} & set(sys.modules)
from otelprof._otlp.exporter import Request, open_exporter
assert open_exporter(destination).deliver(Request({REQUEST.body!r}, 10), None).sent == 10
assert not {{"grpc", "opentelemetry.sdk"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
