"""Spawned workers import the script again."""

import torch
from tiny import Training

if __name__ == "__main__":
    training = Training()
    data = torch.utils.data.TensorDataset(torch.randn(20, 4))
    loader = torch.utils.data.DataLoader(data, 2, num_workers=1, multiprocessing_context="spawn")
    print([training.step(batch) for (batch,) in loader])
