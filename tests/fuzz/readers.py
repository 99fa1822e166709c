"""Fuzzes the readers: `pip install atheris`, then `python -m tests.fuzz.readers CORPUS_DIR`."""

import sys
import tempfile
from pathlib import Path


def check(data, path):
    """Any bytes give an `InputError`, or sound spans."""
    from otelprof._errors import InputError
    from otelprof._map.fragments import map_timeline
    from otelprof._read.profiles import read_profile
    from otelprof._ship.encode import encode_requests
    from tests.support import replay
    from tests.support.receiver import assert_sound, spans_in_requests

    path.write_bytes(data)
    try:
        timelines = read_profile(path)
    except InputError as error:
        assert str(path) in str(error)
        return 0
    spans = []
    for rank, timeline in enumerate(timelines):
        placement = replay.place("fuzz", 16 * rank, 1 << 20)
        fragments = map_timeline(timeline, placement)
        spans += spans_in_requests(encode_requests(placement.resource, fragments))
    assert_sound(spans)
    return len(spans)


if __name__ == "__main__":
    import importlib
    import pkgutil

    import atheris

    with atheris.instrument_imports(include=["otelprof"]):
        for module in pkgutil.iter_modules(importlib.import_module("otelprof._read").__path__):
            importlib.import_module(f"otelprof._read.{module.name}")
        importlib.import_module("otelprof._map.fragments")
    with tempfile.TemporaryDirectory() as folder:
        atheris.Setup(sys.argv, lambda data: check(data, Path(folder, "input")))
        atheris.Fuzz()
