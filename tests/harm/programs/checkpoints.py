"""The job saves and loads, whole modules too."""

import io
import tempfile

import safetensors.torch
import torch
from tiny import Training

training = Training(optimizer=torch.optim.Adam)


def save_and_load():
    torch.save((training.model, training.optimizer), whole := io.BytesIO())
    training.model, training.optimizer = torch.load(
        io.BytesIO(whole.getvalue()), weights_only=False
    )
    with tempfile.NamedTemporaryFile() as file:
        safetensors.torch.save_file(training.model.state_dict(), file.name)
        return b"otelprof" in whole.getvalue(), sorted(safetensors.torch.load_file(file.name))


training.run(save_and_load)
