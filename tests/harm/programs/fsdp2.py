"""FSDP2 with a model that is moved, and a distributed checkpoint."""

import tempfile

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from tiny import Training
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model, mesh = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), init_device_mesh("cpu", (1,))
for module in (*model, model):
    fully_shard(module, mesh=mesh)


def move_and_save():
    model.to("cpu")
    with tempfile.TemporaryDirectory() as folder:
        dcp.async_save(model.state_dict(), checkpoint_id=folder).result()


Training(model).run(move_and_save)
dist.destroy_process_group()
