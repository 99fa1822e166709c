"""The first swap comes when the window has just ended."""

import torch
from tiny import Training

torch.__future__.set_swap_module_params_on_conversion(True)
training = Training()
training.run(steps=7)
training.model.double()
print(training.step(torch.ones(2, 4).double()))
