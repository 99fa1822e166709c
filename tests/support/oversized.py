"""Small files that would be costly to read: for each, its command, its content and its limit."""

import gzip
import json

from otelprof._traces.wire import delimited
from tests.support.sending import EPOCH_US

_SOUND = json.dumps({"ph": "X", "name": "a", "ts": EPOCH_US, "dur": 1}).encode()
_EVENTS = b'{"traceEvents":[' + _SOUND + b","
_SPANS = b'{"resourceSpans":[{"scopeSpans":[{"spans":['
_NO_SPANS = b'{"resourceSpans":[]}\n'
_SPAN = (
    b'{"spanId":"1","startTimeUnixNano":1,'
    b'"attributes":[{"key":"otelprof.kind","value":{"stringValue":"op"}}]},'
)
_ARGUMENT = _EVENTS + _SOUND[:-1] + b',"args":{"a":'
_STEP = _SOUND.replace(b'"a"', b'"ProfilerStep#1","cat":"cpu_op"').replace(b": 1}", b": 0}") + b","
_HOST = delimited(b"\x12", b"/host:CPU")
_EVENT_TYPE = delimited(b"\x22", b"\x08\x00" + delimited(b"\x12", delimited(b"\x12", b"a")))
_PPROF = b"\x0a\x04\x08\x01\x10\x01\x32\x00\x32\x05bytes"


def _repeat(start, unit, end=b""):
    return lambda size: start + unit * (size // len(unit)) + end


def _plane(content):
    return lambda size: delimited(b"\x0a", _HOST + _EVENT_TYPE + content(size))


def _line(unit, end=b""):
    return _plane(lambda size: delimited(b"\x1a", _repeat(b"", unit, end)(size)))


def _processes(size):
    return _EVENTS + b",".join(_SOUND[:-1] + b',"pid":%d}' % pid for pid in range(10_000)) + b"]}"


# Each content is a function of about how many bytes it should have.
CASES = {
    "empty spans": ("report", _repeat(_SPANS, b"{},", b"{}]}]}]}"), "JSON objects"),
    "one span repeated": ("report", _repeat(_SPANS, _SPAN, b"{}]}]}]}"), "JSON objects"),
    "damaged lines": ("report", _repeat(_NO_SPANS, b"x\n"), "damaged lines"),
    "empty documents": ("report", _repeat(b"", _NO_SPANS), "JSON objects"),
    "empty events": ("send", _repeat(_EVENTS, b'{"ph":"X"},', b"{}]}"), "events"),
    "bare braces": ("send", _repeat(_EVENTS, b"{},", b"{}]}"), "values"),
    "one event repeated": ("send", _repeat(_EVENTS, _SOUND + b",", b"{}]}"), "events"),
    "one step repeated": ("send", lambda _: _repeat(_EVENTS, _STEP, b"{}]}")(2 << 20), "steps"),
    "damaged events": ("send", _repeat(_EVENTS, b'{"ph":@},', b"{}]}"), "(values|events)"),
    "events to repair": ("send", _repeat(_EVENTS, b'{"name":"a"b","ts":1},', b"{}]}"), "values"),
    "a long argument": ("send", _repeat(_ARGUMENT + b"[", b"1,", b"1]}}]}"), "values"),
    "a nested argument": ("send", _repeat(_ARGUMENT + b"[", b'{"a":1},', b"1]}}]}"), "values"),
    "many arguments": ("send", _repeat(_ARGUMENT, b'1,"a":', b"1}}]}"), "values"),
    "a long header": ("send", _repeat(_EVENTS + b'{}],"a":[', b"[],", b"1]}"), "values"),
    "many processes": ("send", _processes, "processes"),
    "XPlane events": ("send", _line(b"\x22\x00"), "(bytes|events)"),
    "XPlane lines": ("send", _plane(_repeat(b"", b"\x1a\x00")), "(bytes|threads)"),
    "XPlane planes": ("send", _repeat(delimited(b"\x0a", _HOST), b"\x0a\x00"), "(bytes|planes)"),
    "XPlane damage": ("send", _line(b"\x22\x00", b"\xff"), "(bytes|values)"),
    "pprof samples": ("send", _repeat(_PPROF, b"\x12\x00"), "(bytes|values)"),
}


def write(name, path, size, pack=gzip.compress):
    path.write_bytes(pack(CASES[name][1](size)))
    return path
