"""Training steps to measure against. Each function returns one that does a step."""

import itertools
from collections.abc import Callable

import torch


def _training(model, batches, loss_of) -> Callable[[], None]:
    torch.set_num_threads(1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            return itertools.repeat(batches)

    loader = iter(torch.utils.data.DataLoader(Endless(), batch_size=None))

    def step() -> None:
        loss_of(next(loader)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def small_transformer(tokens: int = 16) -> Callable[[], None]:
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 6)
    return _training(model, torch.randn(2, tokens, 64), lambda x: model(x).square().mean())


def transformer_on_gpu(layers: int, width: int, tokens: int) -> Callable[[], None]:
    """Each step ends by waiting for the device, as one does that logs its loss."""
    torch.set_float32_matmul_precision("high")
    layer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True, device="cuda")
    model = torch.nn.TransformerEncoder(layer, layers)
    batch = torch.randn(8, tokens, width, device="cuda")
    train = _training(model, batch, lambda x: model(x).square().mean())

    def step() -> None:
        train()
        torch.cuda.synchronize()

    return step


def distilgpt2() -> Callable[[], None]:
    """Downloads the model's weights on first use."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    return _training(model, torch.randint(50_000, (1, 32)), lambda x: model(x, labels=x).loss)
