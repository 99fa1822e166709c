import gzip
import random

import pytest

from tests.fuzz.readers import check
from tests.support.sending import small_trace, text_of

TOKENS = (b'"', b"\\", b"{", b"}", b"[", b"]", b",", b"-", b"9" * 25, b"1e999", b"null", b"\xff")


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 4)):
        at = chance.randrange(len(data) + 1)
        other = chance.randrange(len(data) + 1)
        insert = chance.choice((*TOKENS, chance.randbytes(2), data[other : other + 40]))
        data[at : at + chance.choice((0, 1, len(insert), 30))] = insert
    return bytes(data[: chance.randrange(len(data) + 1)] if chance.random() < 0.2 else data)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    import jax

    folder = tmp_path_factory.mktemp("profile")
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    double = jax.jit(lambda x: x @ x)
    x = double(jax.numpy.ones((4, 4)))
    with (
        jax.profiler.trace(folder, profiler_options=options),
        jax.profiler.StepTraceAnnotation("train", step_num=1),
    ):
        double(x).block_until_ready()
    return {
        "kineto": text_of(small_trace()),
        "chrome": b'[{"ph":"B","name":"a","ts":1,"pid":1},{"ph":"E","ts":9,"pid":1}]',
        "xplane": next(folder.rglob("*.xplane.pb")).read_bytes(),
        "xla json": gzip.decompress(next(folder.rglob("*.trace.json.gz")).read_bytes()),
        "pprof": gzip.decompress(jax.profiler.device_memory_profile()),
    }


@pytest.mark.parametrize("form", ["kineto", "chrome", "xplane", "xla json", "pprof"])
def test_a_mutated_profile_gives_sound_spans_or_a_clear_error(samples, tmp_path, form):
    assert check(samples[form], tmp_path / "input")
    chance = random.Random(0)
    survivors = [check(mutated(samples[form], chance), tmp_path / "input") for _ in range(200)]
    assert any(survivors)
