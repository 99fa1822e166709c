"""Shapes are recorded of tensors that have none, or no strides or storage."""

import torch
from tiny import Training
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

training = Training()


def unusual():
    dense = torch.eye(3)
    with FakeTensorMode():
        fake = torch.ones(3) + 1
    with FlopCounterMode(display=False) as flops:
        training.step()
    return (
        (dense.to_sparse() * 2).to_dense().sum(),
        (dense.to_sparse_csr() @ dense).sum(),
        (torch.nested.nested_tensor([dense[0], dense[1, :2]], layout=torch.jagged) * 2).is_nested,
        (torch.ones(2, device="meta") + 1).shape,
        torch.func.vmap(torch.func.grad(lambda x: x.sin().sum()))(dense).sum(),
        fake.shape,
        flops.get_total_flops(),
    )


training.run(unusual)
