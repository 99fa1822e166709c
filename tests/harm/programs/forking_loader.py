"""Workers are forked at every step, and say whether they are being profiled."""

import torch
from tiny import Training


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        with torch.profiler.record_function("load"):
            return torch.autograd._profiler_enabled(), torch.autograd.profiler._is_profiler_enabled


Training().run(lambda: list(torch.utils.data.DataLoader(Data(), None, num_workers=2)))
