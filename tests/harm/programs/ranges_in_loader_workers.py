"""A data set has ranges, modules and an optimizer of its own, and one sample raises."""

import gc

import torch
from tiny import Training
from torch.profiler import record_function


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, index):
        with record_function("sample"):
            if index == 21:
                raise KeyError("mine")
            torch.optim.SGD([torch.ones(1)]).step()
            return torch.nn.ReLU()(torch.randn(4))


training = Training()
loader = torch.utils.data.DataLoader(Data(), 2, num_workers=2, multiprocessing_context="fork")
for _ in range(2):
    try:
        for batch in loader:
            print(training.step(batch))
    except KeyError as error:
        print(error)
    gc.collect()  # Or the next workers might, with the failed iterator in the garbage.
