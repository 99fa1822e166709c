"""Two ranks share one device. NCCL allows that between hosts, so each claims to be on its own."""

import pytest

from tests.support.backends import eventually
from tests.support.cuda import device_ms
from tests.support.spans import Spans, step_of

pytestmark = pytest.mark.gpu
LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1, "NCCL_RAS_ENABLE": 0}
JOIN = """
    import os, sys, time, torch, torch.distributed as dist, otelprof, otelprof.torch
    rank = int(os.environ["RANK"])
    os.environ["NCCL_HOSTID"] = f"host{rank}"
    torch.cuda.set_device(0)
    dist.init_process_group("nccl")
    def wrapped(how):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 1)).cuda()
        if how == "ddp":
            return torch.nn.parallel.DistributedDataParallel(model)
        from torch.distributed import fsdp
        if how == "fsdp1":
            return fsdp.FullyShardedDataParallel(model, device_id=0)
        fsdp.fully_shard(model[0])
        return fsdp.fully_shard(model)
"""


@pytest.mark.parametrize("how", ["ddp", "fsdp1", "fsdp2"])
def test_the_wait_for_a_late_rank_shows_on_the_devices_clock(jobs, shipped, how):
    source = f"""{JOIN}
    class Data(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            time.sleep(0.2 * rank * timed)
            return super().__getitem__(index)[0]
    def train(prof):
        model = wrapped(sys.argv[1])
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for x in torch.utils.data.DataLoader(Data(torch.ones(12, 64) * (rank + 1))):
            loss = model(x.cuda()).sum()
            loss.backward()
            optimizer.step()
            loss = loss.item()
            prof and prof.step()
        return loss
    timed = False
    expected, timed = train(None), True
    with otelprof.profile() as prof:
        assert train(prof) == expected
    dist.destroy_process_group()
    """
    assert jobs.torchrun(2, jobs.write(source), how, **LOOPBACK).finish().warnings == []
    early, late = (shipped().steps(rank)[8] for rank in range(2))
    assert device_ms(early, "collective") > 150 > 50 > device_ms(late, "collective")
    assert device_ms(early, "forward") + device_ms(early, "backward") < 50
    assert device_ms(late, "data") > 150


def test_a_windows_collectives_have_their_kernels_and_sizes(jobs, shipped):
    source = f"""{JOIN}
    x = torch.ones(1000, device="cuda")
    with otelprof.torch.profile(schedule=otelprof.schedule(wait=1, warmup=1, active=1)) as prof:
        for _ in range(3):
            dist.all_reduce(x)
            torch.cuda.synchronize()
            prof.step()
    dist.destroy_process_group()
    """
    assert jobs.torchrun(2, jobs.write(source), **LOOPBACK).finish().warnings == []
    kernels = shipped().of_kind("kernel")
    facts = [
        [kernel.attributes[f"otelprof.collective.{key}"] for key in ("name", "bytes", "group_size")]
        for kernel in kernels
    ]
    assert facts == [["allreduce", 4000, 2]] * 2 and len({span.trace_id for span in kernels}) == 1


def test_a_rank_that_skips_a_collective_stalls_its_peer(jobs, shipped, receiver):
    source = f"""{JOIN}
    x = torch.ones(1000, device="cuda")
    dist.all_reduce(x)
    with otelprof.profile(stall_timeout_s=3) as prof:
        for step in range(10):
            if (rank, step) == (1, 5):
                with otelprof.range("elsewhere"):
                    while not os.path.exists("go on"):
                        time.sleep(0.1)
            dist.all_reduce(x)
            x[0].item()
            prof.step()
    dist.destroy_process_group()
    """
    job = jobs.torchrun(2, jobs.write(source), **LOOPBACK)
    eventually(lambda: len(Spans(receiver.spans()).named("stall")) >= 2)
    (job.folder / "go on").touch()
    job.finish()
    stalls = {span.attributes["otelprof.rank"]: span for span in shipped().named("stall")}
    assert [step_of(stalls[rank]) for rank in range(2)] == [5, 5]
    assert [stalls[rank].attributes["otelprof.stall.collectives"] for rank in range(2)] == [6, 5]
