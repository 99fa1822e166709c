import functools
import threading

import nvtx as package
import pytest
import torch

import otelprof
import otelprof.torch
from otelprof import nvtx
from otelprof._hooks.nvtx import native, stacks


@pytest.fixture(autouse=True)
def _empty_stacks():
    yield
    stacks.domains().clear()


def test_depths_marks_and_torchs_spellings(shipped, said):
    with otelprof.profile() as prof:
        assert (nvtx.rangePushA("outer"), nvtx.range_push("inner")) == (0, 1)
        nvtx.markA("here")
        with nvtx.range("layer {}", 3):
            nvtx.mark("there")
        assert (nvtx.range_pop(), nvtx.rangePop()) == (1, 0)
        prof.step()
    spans = shipped()
    assert spans.above(spans.one("layer 3")) == ["inner", "outer", "rank 0", "step"]
    assert [spans.events(name)[0][0].name for name in ("here", "there")] == ["inner", "layer 3"]
    assert said() == []


def test_a_started_range_ends_in_another_thread(shipped):
    with otelprof.profile() as prof:
        first, second = nvtx.range_start("first"), nvtx.range_start("second")
        thread = threading.Thread(target=nvtx.range_end, args=(first,))
        thread.start()
        thread.join()
        nvtx.range_end(second)
        nvtx.range_end(second)
        prof.step()
    spans = shipped()
    first, second = spans.one("first"), spans.one("second")
    assert first.start_ns < second.start_ns < first.end_ns < second.end_ns
    assert spans.above(second) == ["rank 0", "step"]


def test_unpaired_calls_give_one_warning_and_sound_spans(shipped, said):
    with otelprof.profile() as prof:
        assert nvtx.rangePop() == nvtx.rangePop() == -1
        nvtx.rangePushA("across")
        prof.step()
        nvtx.rangePop()
        for _ in range(40):
            nvtx.rangePushA("leaked")
            prof.step()
    spans = shipped()
    assert spans.steps_with("across") == [0] and len(spans.steps()) == 41
    assert [span.attributes["otelprof.unfinished"] for span in spans.named("leaked")] == [True] * 40
    assert len(said()) == 1


def test_calls_go_on_to_real_nvtx(monkeypatch):
    calls = []
    tool = native.Native(calls.append, lambda: calls.append("pop"), calls.append, len, calls.append)
    monkeypatch.setattr(native, "_found", tool)
    with nvtx.range("a"):
        nvtx.markA("b")
    nvtx.range_end(nvtx.range_start("four"))
    assert calls == ["a", "b", "pop", 4]


@pytest.mark.parametrize("no_id", [None, -1, 1 << 64])
def test_ending_what_is_no_id_does_nothing(monkeypatch, no_id):
    tool = native.Native(len, list, len, len, lambda range_id: int.to_bytes(range_id, 8, "little"))
    monkeypatch.setattr(native, "_found", tool)
    assert nvtx.range_end(no_id) is None


@pytest.mark.parametrize("profile", [otelprof.profile, otelprof.torch.profile])
def test_existing_calls_are_captured_once_and_the_patches_undone(shipped, profile):
    def originals():
        return torch.cuda.nvtx._nvtx, package.push_range, package.annotate.__enter__

    before = originals()
    with profile() as prof:
        with torch.cuda.nvtx.range("torch's"), package.annotate("package's", domain="d"):
            torch.cuda.nvtx.mark("m1")
            package.mark("m2")
            package.push_range("pushed")
            with nvtx.range("ours"):
                package.annotate("decorated")(lambda: None)()
            package.pop_range()
        package.end_range(package.start_range("started"))
        torch.cuda.nvtx.range_end(torch.cuda.nvtx.range_start("torch started"))
        prof.step()
    assert originals() == before
    spans = shipped()
    chain = ["ours", "pushed", "package's", "torch's", "rank 0", "step"]
    assert spans.above(spans.one("decorated")) == chain
    assert spans.one("package's").attributes["otelprof.nvtx.domain"] == "d"
    assert spans.steps_with("started") == spans.steps_with("torch started") == [0]
    assert len(spans.events("m1")) == len(spans.events("m2")) == 1


def test_it_works_with_no_torch(jobs, shipped):
    source = """
        import sys
        sys.modules["torch"] = sys.modules["nvtx"] = None
        import otelprof
        from otelprof.nvtx import rangePop, rangePushA
        with otelprof.profile():
            print(rangePushA("alone"), rangePop())
    """
    assert jobs.python(source).finish().out == "0 0\n"
    assert shipped().one("alone")


def test_a_decorated_generator_does_not_take_its_callers_pop(shipped, said):
    @nvtx.range("load")
    def load():
        yield from range(3)

    with otelprof.profile() as prof:
        batches = load()
        for _ in range(3):
            with nvtx.range("data"):
                next(batches)
            assert (nvtx.rangePushA("forward"), nvtx.rangePop()) == (0, 0)
            prof.step()
        batches.close()
    spans = shipped()
    assert spans.steps_with("data") == [0, 1, 2] and spans.one("load") and said() == []


def test_the_packages_decorator_leaves_what_is_no_plain_function(shipped):
    with otelprof.profile():

        class Model:
            @package.annotate("size")
            @functools.cached_property
            def size(self):
                return 3

            @package.annotate("static")
            @staticmethod
            def make():
                return 4

        cached = functools.lru_cache(abs)
        assert package.annotate("cached")(cached) is cached
        assert (Model().size, Model().make()) == (3, 4)
    assert shipped().one("static")
