"""TorchScript, fx and export each look at the model in a window."""

import warnings

import torch
from tiny import Training

warnings.simplefilter("ignore")
training, x = Training(), torch.ones(2, 4)


def convert():
    traced = torch.fx.symbolic_trace(training.model)
    models = (torch.jit.script(training.model), torch.jit.trace(training.model, x), traced)
    exported = torch.export.export(training.model, (x,))
    return [model(x).sum().item() for model in models], len(exported.graph.nodes)


training.run(convert)
