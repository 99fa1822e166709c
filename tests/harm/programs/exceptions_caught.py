"""Each phase fails in turn, and the loop goes on."""

import io

import torch
from tiny import Training

training = Training()


class Broken(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        raise OSError("bad record")


def fail_everywhere():
    attempts = (
        lambda: list(torch.utils.data.DataLoader(Broken())),
        lambda: training.model(torch.ones(5)),
        lambda: torch.ones(1).backward(),
        lambda: training.optimizer.step(lambda: 1 / 0),
        lambda: torch.save(lambda: 0, io.BytesIO()),
        lambda: torch.save(0, "/no/such/folder/file"),
    )
    kinds = []
    for attempt in attempts:
        try:
            attempt()
        except Exception as error:
            kinds.append(type(error).__name__)
    return kinds


training.run(fail_everywhere)
