"""A model is compiled for the first time in a window, again for a new shape, and as one graph."""

import torch
from tiny import Training

training, graphs = Training(), []


def backend(graph, inputs):
    graphs.append([node.name for node in graph.graph.nodes])
    return graph


whole = torch.compile(training.model, backend=backend, fullgraph=True, dynamic=False)
sizes = iter(range(1, 9))
training.run(lambda: whole(torch.ones(next(sizes) // 2 + 1, 4)).sum().item())
print(len(graphs), graphs[-1])
