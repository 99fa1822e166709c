"""TorchScript, fx and export each look at the model in a window."""

import warnings

import torch
from tiny import Training
from torch.jit._script import script
from torch.jit._trace import trace

warnings.simplefilter("ignore")
training, x = Training(), torch.ones(2, 4)


def convert():
    traced = torch.fx.symbolic_trace(training.model)
    models = (script(training.model), trace(training.model, x), traced)
    exported = torch.export.export(training.model, (x,))
    return [model(x).sum().item() for model in models], len(exported.graph.nodes)


training.run(convert)
