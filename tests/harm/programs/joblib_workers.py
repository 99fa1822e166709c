"""joblib sends the script's own classes to its workers by value."""

import joblib
import torch
from tiny import Training


class Sign(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= 0.01 * parameter.grad.sign()


class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


def trial(training):
    return training.step(torch.ones(2, 4))


training = Training(Net(4, 1), Sign)
with joblib.Parallel(2) as parallel:
    training.run(lambda: parallel([joblib.delayed(trial)(training)]))
