"""Tensors are swapped, directly and by torch, in a window and after it."""

import torch
from tiny import Training

torch.__future__.set_swap_module_params_on_conversion(True)
training = Training()


def swap():
    one, other = torch.ones(2), torch.zeros(3)
    one + 1
    torch.utils.swap_tensors(one, other)
    training.model.double().float()
    training.model.load_state_dict(training.model.state_dict())
    return one.shape


training.run(swap)
