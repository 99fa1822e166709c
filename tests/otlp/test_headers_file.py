"""Headers from a file that people write by hand, or that Kubernetes mounts."""

import os
from contextlib import closing

import pytest

from otelprof._core.errors import UsageError
from otelprof._core.headers import read_headers_file
from otelprof._core.request import Request
from otelprof._core.settings import resolve_settings
from otelprof._otlp.exporter import open_transport
from otelprof._otlp.transports.outcome import Accepted
from tests.support.delivery import Retries, destination_of, exporter_to
from tests.support.faulty_receiver import FaultyReceiver, needs_token
from tests.support.requests import make_request

both = pytest.mark.parametrize("protocol", ["grpc", "http"])


@pytest.fixture
def file(tmp_path):
    (tmp_path / "headers").write_text("authorization=Bearer first-token\n")
    return tmp_path / "headers"


@pytest.mark.parametrize(
    "content",
    [
        b"authorization=Bearer a:b==\nx-tenant=t",
        b"Authorization=Bearer%20a:b==,X-Tenant=t\n",
        b"\xef\xbb\xbfAuthorization: Bearer a:b==\r\nX-Tenant:t\r\n\r\n",
        b"# rotated daily\n\n  authorization = Bearer a:b==  \nx-tenant:\tt\n",
    ],
)
def test_the_ways_to_write_it(file, content):
    file.write_bytes(content)
    assert read_headers_file(str(file)) == {"authorization": "Bearer a:b==", "x-tenant": "t"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no header"),
        (b"a=b\nhunter2\n", "line 2 is not name=value"),
        (b"hunter2==\n", "line 1 has no value"),
        (b"export KEY=hunter2", "line 1 has a name"),
        ("a=hunter2".encode("utf-16"), "not UTF-8"),
        (b"a=" + b"hunter2" * 10_000, "64 KiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_raises_at_start_up_and_is_not_quoted(file, content, message):
    file.write_bytes(content)
    with pytest.raises(UsageError, match=message) as caught:
        resolve_settings({"headers_file": file})
    assert "hunter2" not in str(caught.value)


@both
@pytest.mark.parametrize("signal", ["traces", "metrics"])
def test_a_swapped_link_rotates_the_token(protocol, signal, file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.symlink(file, "link")
    with FaultyReceiver(protocol) as server:
        options = {"headers_file": "link", "headers": "authorization=stale"}
        with closing(open_transport(destination_of(server.endpoint, signal, **options))) as way:
            monkeypatch.chdir("/")
            server.rule = server.metrics_rule = needs_token("first-token")
            assert way.send(Request(b"", 0)) == Accepted()
            (tmp_path / "link").unlink()
            assert way.send(Request(b"", 0)) == Accepted()

            server.rule = server.metrics_rule = needs_token("second-token")
            problem = way.send(Request(b"", 0)).problem
            assert "cannot read it" in problem and "first-token" not in problem
            (tmp_path / "next").write_text("Authorization: Bearer second-token")
            (tmp_path / "link").symlink_to("next")
            assert way.send(Request(b"", 0)) == Accepted()


@both
def test_nothing_is_sent_without_the_files_headers(protocol, file):
    request = make_request(3)
    with FaultyReceiver(protocol) as server, exporter_to(server.endpoint, headers_file=file) as way:
        file.write_text("")
        result = way.deliver(request, Retries())
        assert result.unsent == request and str(file) in result.problem and not server.calls
        file.write_text("key=value")
        assert way.deliver(request, Retries()).sent == 3


def test_a_receiver_of_metrics_alone_does_not_get_the_file(file):
    options = {"headers_file": file, "METRICS_ENDPOINT": "http://prometheus/otlp"}
    assert destination_of("http://jaeger", "traces", **options).headers_file == str(file)
    assert destination_of("http://jaeger", "metrics", **options).headers_file is None
