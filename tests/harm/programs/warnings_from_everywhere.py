"""Warnings point, at several depths, from inside each hook at the script."""

import warnings

import nvtx
import torch
from tiny import Training


def complain(what):
    for level in range(1, 10):
        warnings.warn(f"{what} {level}", stacklevel=level)


class Net(torch.nn.Linear):
    @nvtx.annotate("forward")
    def forward(self, x):
        complain("forward")
        return super().forward(x)


class Optimizer(torch.optim.SGD):
    def add_param_group(self, group):
        complain("init")
        super().add_param_group(group)

    def step(self):
        complain("step")
        super().step()


class Data(torch.utils.data.IterableDataset):
    def __iter__(self):
        complain("data")
        yield torch.ones(4)


training = Training(Net(4, 1), Optimizer)
training.model.weight.register_hook(lambda _: complain("backward"))
schedule = torch.optim.lr_scheduler.StepLR(training.optimizer, 1)
schedule.step()
training.run(lambda: len(list(torch.utils.data.DataLoader(Data()))))
