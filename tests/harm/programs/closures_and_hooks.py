"""L-BFGS calls the model from inside its step, and other optimizers step inside backward."""

import torch
from tiny import Training

outer = Training(optimizer=torch.optim.LBFGS)
for _ in range(8):
    outer.optimizer.step(lambda: outer.optimizer.zero_grad() or outer.backward(torch.ones(2, 4)))
print(outer.backward())

model = torch.nn.Linear(4, 1)
for parameter in model.parameters():
    optimizer = torch.optim.SGD([parameter], lr=0.1)
    parameter.register_post_accumulate_grad_hook(lambda _, optimizer=optimizer: optimizer.step())
for _ in range(10):
    model(torch.ones(4)).sum().backward()
print(model.bias.item())
