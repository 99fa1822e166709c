import gzip
import random

import pytest

from otelprof._core.errors import InputError
from otelprof._read import pprof
from otelprof._read.nsys import reader as nsys
from otelprof._read.xplane import reader as xplane
from tests.support.shared import manifest

PROFILE = "pprof/jax_cuda_device_memory.prof"


def test_figures_equal_the_manifest(traces):
    totals = manifest()[PROFILE]["totals_by_label"]
    buffers = totals["device=cuda:0,kind=buffer"]
    (timeline,) = pprof.read_pprof(traces / PROFILE)
    (mark,) = timeline.marks
    found = {key.removeprefix("otelprof.heap."): value for key, value in mark.attributes}
    assert (found["devices"], found["device_bytes"]) == (("cuda:0",), (buffers["space/bytes"],))
    assert found["bytes"] == sum(found["site_bytes"]) == buffers["space/bytes"]
    assert found["buffers"] == buffers["allocations/count"]
    assert found["executable_bytes"] == totals["kind=executable"]["space/bytes"]
    assert not [site for site in found["sites"] if "/jax/_src/" in site]
    assert mark.time_ns == (traces / PROFILE).stat().st_mtime_ns
    assert pprof.memory_profile_attributes((traces / PROFILE).read_bytes()) == mark.attributes


@pytest.mark.parametrize("name", manifest())
def test_each_binary_format_claims_only_its_own_files(traces, name):
    with (traces / name).open("rb") as file:
        head = (gzip.open(file) if file.peek(2)[:2] == b"\x1f\x8b" else file).read(1 << 16)  # noqa: SIM115
    formats = {"xplane": xplane, "nsys": nsys, "pprof": pprof}
    claimed = {key for key, module in formats.items() if module.looks_like(head)}
    assert claimed == {name.split("/")[0]} & formats.keys()


def test_a_cpu_profile_is_refused(tmp_path):
    sample_type, strings = b"\x0a\x04\x08\x01\x10\x02", b"\x32\x00\x32\x03cpu\x32\x0bnanoseconds"
    (tmp_path / "cpu.prof").write_bytes(sample_type + strings)
    with pytest.raises(InputError, match=r"cpu\.prof: .*only memory profiles"):
        pprof.read_pprof(tmp_path / "cpu.prof")


def test_random_damage_gives_an_event_or_one_line(traces, tmp_path):
    original, chance, read = gzip.decompress((traces / PROFILE).read_bytes()), random.Random(0), 0
    for _ in range(100):
        data = bytearray(original[: chance.choice([None, chance.randrange(len(original))])])
        data[chance.randrange(len(data))] = chance.randrange(256)
        (tmp_path / "x").write_bytes(data)
        try:
            read += len(pprof.read_pprof(tmp_path / "x")[0].marks)
        except InputError as error:
            assert "\n" not in str(error)
    assert read > 30
