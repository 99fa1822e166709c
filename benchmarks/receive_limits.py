"""What the costliest requests cost `otelprof receive`: python -m benchmarks.receive_limits"""

import gzip
import http.client
import re
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otelprof._otlp.otlp_json import to_json
from otelprof._otlp.quiet_grpc import grpc
from otelprof._otlp.receiver import limits
from otelprof._traces.wire import delimited

_EXPORT = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"


def _spans(spans: bytes) -> bytes:
    return delimited(b"\x0a", delimited(b"\x12", spans))


def _json(span: bytes, count: int) -> bytes:
    return b'{"resourceSpans":[{"scopeSpans":[{"spans":[%b{}]}]}]}' % ((span + b",") * count)


def _requests() -> dict[str, bytes]:
    attribute = b"\x4a\x08\x0a\x01k\x12\x03\x0a\x01v"
    attributes = b'{"attributes":[%b]}' % b",".join([b'{"key":"k","value":{"intValue":"1"}}'] * 20)
    return {
        "30 million empty spans": _spans(b"\x12\x00" * 30_000_000),
        "30 million empty events": _spans(delimited(b"\x12", b"\x5a\x00" * 30_000_000)),
        "200 MiB of zeros": bytes(200 << 20),
        "JSON, 20 million empty spans": _json(b"{}", 20_000_000),
        "the most attributes": _spans(delimited(b"\x12", attribute * (limits.MAX_FIELDS // 4 - 9))),
        "the most events": _spans(delimited(b"\x12", b"\x5a\x00" * (limits.MAX_FIELDS - 99))),
        "JSON, the most attributes": _json(attributes, limits.MAX_JSON_VALUES // 83),
    }


def _send(endpoint: str, body: bytes, over_grpc: bool) -> tuple[object, float]:
    address = urlsplit(endpoint).netloc
    kind = "application/json" if body.startswith(b"{") else "application/x-protobuf"
    body = body if over_grpc else gzip.compress(body, 6)
    started = time.monotonic()
    status: object = "OK"
    if over_grpc:
        options = [("grpc.enable_http_proxy", 0)]
        with grpc.insecure_channel(address, options, grpc.Compression.Gzip) as channel:
            try:
                channel.unary_unary(_EXPORT)(body)
            except grpc.RpcError as error:
                status = error.code().name
    else:
        connection = http.client.HTTPConnection(address)
        headers = {"Content-Type": kind, "Content-Encoding": "gzip"}
        connection.request("POST", "/v1/traces", body, headers)
        status = connection.getresponse().status
    return status, time.monotonic() - started


def main() -> None:
    """Over gRPC the time includes the sender's compression."""
    command = [sys.executable, "-m", "otelprof", "receive", "--out=/dev/null"]
    command += ["--grpc-port=0", "--http-port=0"]
    for name, body in _requests().items():
        for side in ("HTTP",) if body.startswith(b"{") else ("HTTP", "gRPC"):
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
                assert process.stdout is not None
                by_grpc, by_http = (process.stdout.readline().split()[-1] for _ in range(2))
                cpu_times = psutil.Process(process.pid).cpu_times
                cpu_before_s = sum(cpu_times()[:2])
                status, seconds = _send(
                    by_http if side == "HTTP" else by_grpc, body, side != "HTTP"
                )
                cpu_s = sum(cpu_times()[:2]) - cpu_before_s
                memory = Path(f"/proc/{process.pid}/status").read_text()
                process.terminate()
            peak_mb = int(re.findall(r"VmHWM:\s*(\d+)", memory)[0]) / 1000
            cost = f"{seconds:4.1f} s ({cpu_s:3.1f} s of CPU) {peak_mb:5.0f} MB"
            print(f"{name:<30} {side} {status!s:<19} {cost}")
    message = ExportTraceServiceRequest.FromString(_requests()["the most attributes"])
    for encode in (to_json, MessageToDict):
        started = time.process_time()
        encode(message)
        print(f"the most attributes, by {encode.__name__}: {time.process_time() - started:.1f} s")


if __name__ == "__main__":
    main()
