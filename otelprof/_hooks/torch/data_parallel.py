"""Traces the scatter and gather of `nn.DataParallel`."""

from collections.abc import Callable
from typing import Any

import torch

from otelprof._hooks.patching import Patches
from otelprof._hooks.torch.scatter_gather import traced_gather, traced_scatter


def _scatter(stock: Any) -> Any:
    def scatter(self: Any, inputs: Any, kwargs: Any, device_ids: Any) -> Any:
        def call() -> Any:
            return stock(self, inputs, kwargs, device_ids)

        return traced_scatter(call, (inputs, kwargs), device_ids, self.dim, paired=True)

    return scatter


def _gather(stock: Any) -> Any:
    def gather(self: Any, outputs: Any, output_device: Any) -> Any:
        def call() -> Any:
            return stock(self, outputs, output_device)

        return traced_gather(call, outputs, output_device, self.dim)

    return gather


def install() -> Callable[[], None]:
    patches = Patches()
    patches.wrap(torch.nn.DataParallel, "scatter", _scatter)
    patches.wrap(torch.nn.DataParallel, "gather", _gather)
    return patches.undo
