from collections import namedtuple

import pytest
import torch
from torch.nn.parallel import scatter_gather as stock

import otelprof
import otelprof.torch

Pair = namedtuple("Pair", "left right")
CPUS = [-1, -1]
pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="only CUDA builds can scatter")


def plain(value):
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return (type(value), [*map(plain, value)]) if isinstance(value, list | tuple) else value


def test_scatter_returns_what_torchs_does_and_describes_the_shards(shipped):
    x = torch.arange(20.0).reshape(5, 4)
    nested = {"pair": Pair(x, [x[:, 0].long(), "text"]), "none": None}
    with otelprof.profile():
        assert plain(otelprof.torch.scatter(nested, CPUS)) == plain(stock.scatter(nested, CPUS))
        assert plain(otelprof.torch.scatter(x, CPUS, 1)) == plain(stock.scatter(x, CPUS, 1))
        ours = otelprof.torch.scatter_kwargs((x,), {"mask": x}, CPUS)
        assert plain(ours) == plain(stock.scatter_kwargs((x,), {"mask": x}, CPUS))
    first, second, third = (span.attributes for span in shipped().named("scatter"))
    assert first["otelprof.input.shapes"] == ["[5,4]", "[5]"]
    assert first["otelprof.shard.shapes"] == ["[3,4] [3]", "[2,4] [2]"]
    assert first["otelprof.shard.sources"] == ["cpu"]
    assert first["otelprof.shard.targets"] == ["cpu", "cpu"]
    assert (first["otelprof.bytes"], first["otelprof.shard.imbalance"]) == (120, 1.2)
    assert (second["otelprof.shard.dim"], second["otelprof.shard.imbalance"]) == (1, 1.0)
    assert third["otelprof.shard.shapes"] == ["[3,4] [3,4]", "[2,4] [2,4]"]


def test_gather_of_cpu_tensors_raises_and_is_an_error_span(shipped):
    shards = [torch.ones(3, 2), torch.ones(1, 2)]
    with pytest.raises(Exception) as theirs:
        stock.gather(shards, "cpu")
    with otelprof.profile():
        with pytest.raises(theirs.type):
            otelprof.torch.gather(shards, "cpu")
        assert otelprof.torch.gather([{"a": None}, {"a": None}], "cpu") == {"a": None}
    failed, empty = shipped().named("gather")
    assert str(theirs.value) in failed.error and empty.error is None
    assert failed.attributes["otelprof.shard.shapes"] == ["[3,2]", "[1,2]"]
    assert failed.attributes["otelprof.shard.imbalance"] == 1.5


def test_data_parallel_is_traced_and_then_left_as_it_was(shipped):
    before = torch.nn.DataParallel.scatter
    wrapped = torch.nn.DataParallel(torch.nn.Linear(4, 1))
    wrapped.dim = 0
    with otelprof.profile():
        inputs, _ = wrapped.scatter((torch.ones(6, 4),), {}, CPUS)
    assert [shard[0].shape for shard in inputs] == [(3, 4)] * 2
    assert shipped().one("scatter").attributes["otelprof.shard.shapes"] == ["[3,4]", "[3,4]"]
    assert torch.nn.DataParallel.scatter is before


@pytest.mark.gpu
def test_data_parallel_on_a_device(shipped):
    wrapped = torch.nn.DataParallel(torch.nn.Linear(4, 1).cuda(), device_ids=[0, 0])
    with otelprof.profile():
        assert wrapped(torch.ones(6, 4)).shape == (6, 1)
    spans = shipped()
    assert spans.one("scatter").attributes["otelprof.shard.targets"] == ["cuda:0", "cuda:0"]
    assert spans.one("gather").attributes["otelprof.bytes"] == 24
