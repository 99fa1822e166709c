"""torch's scatter and gather, each as a span that says what moved where."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.nn.parallel import scatter_gather as stock

from otelprof._core import attributes as names
from otelprof._core.guard import guard
from otelprof._core.model import Attributes
from otelprof._hooks.patching import Patch
from otelprof._record.compiling import compiling
from otelprof._record.current import current
from otelprof._record.ranges import named
from otelprof._record.values import describe_inputs, leaves_of, shape_of, text

_MAX_SHARDS = 128


def scatter(inputs: Any, target_gpus: Sequence[Any], dim: int = 0) -> Any:
    """`torch.nn.parallel.scatter`."""
    return traced_scatter(lambda: stock.scatter(inputs, target_gpus, dim), inputs, target_gpus, dim)


def scatter_kwargs(
    inputs: tuple[Any, ...], kwargs: dict[str, Any] | None, target_gpus: Sequence[Any], dim: int = 0
) -> Any:
    """`torch.nn.parallel.scatter_gather.scatter_kwargs`."""

    def call() -> Any:
        return stock.scatter_kwargs(inputs, kwargs, target_gpus, dim)

    return traced_scatter(call, (inputs, kwargs), target_gpus, dim, paired=True)


def gather(outputs: Any, target_device: Any, dim: int = 0) -> Any:
    """`torch.nn.parallel.gather`."""
    call = lambda: stock.gather(outputs, target_device, dim)  # noqa: E731
    return traced_gather(call, outputs, target_device, dim)


def traced_scatter(
    call: Callable[[], Any], inputs: Any, targets: Sequence[Any], dim: int, paired: bool = False
) -> Any:
    """With `paired`, the result is the shards of the arguments, then those of the keywords."""

    def after(result: Any) -> Attributes:
        return _shards(itertools.zip_longest(*result) if paired else result)

    return _traced("scatter", call, lambda: _route(inputs, targets, dim), after)


def traced_gather(call: Callable[[], Any], outputs: Any, target: Any, dim: int) -> Any:
    def before() -> Attributes:
        # An iterator would be used up by a look at it.
        shards = _shards(outputs) if isinstance(outputs, list | tuple) else ()
        return _route(outputs, [target], dim) + shards

    return _traced("gather", call, before, lambda result: ())


def _traced(
    name: str,
    call: Callable[[], Any],
    before: Callable[[], Attributes],
    after: Callable[[Any], Attributes],
) -> Any:
    if compiling() or current.journal is None:
        return call()
    span = named(name)
    span.begin(_safely(before))
    try:
        result = call()
    except BaseException as error:
        span.end(error=error)
        raise
    span.end(_safely(lambda: after(result)))
    return result


def _safely(describe: Callable[[], Attributes]) -> Attributes:
    with guard("describing a scatter or gather"):
        return describe()
    return ()


def _tensors(value: object) -> list[Any]:
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, torch.Tensor)]


def _device_name(device: object) -> str:
    if isinstance(device, int):
        accelerator = getattr(torch._utils, "_get_available_device_type", str)() or "cuda"
        return "cpu" if device < 0 else f"{accelerator}:{device}"
    return text(device)


def _route(inputs: object, targets: object, dim: object) -> Attributes:
    sources = dict.fromkeys(str(tensor.device) for tensor in _tensors(inputs))
    listed = targets[:_MAX_SHARDS] if isinstance(targets, list | tuple | range) else ()
    return (
        *describe_inputs(inputs),
        (names.SHARD_DIM, dim if isinstance(dim, int) else text(dim)),
        (names.SHARD_SOURCES, tuple(sources)),
        (names.SHARD_TARGETS, tuple(map(_device_name, listed))),
    )


def _shards(shards: Iterable[object]) -> Attributes:
    parts = [_tensors(shard) for shard in itertools.islice(shards, _MAX_SHARDS)]
    sizes = [sum(tensor.numel() * tensor.element_size() for tensor in part) for part in parts]
    return (
        (names.SHARD_SHAPES, tuple(text(" ".join(map(shape_of, part)), 256) for part in parts)),
        (names.BYTES, sum(sizes)),
        (names.SHARD_IMBALANCE, max(sizes) * len(sizes) / sum(sizes) if any(sizes) else 1.0),
    )


def trace_parallel_scatter(stock: Any, patch: Patch) -> Any:
    def scatter(self: Any, inputs: Any, kwargs: Any, device_ids: Any) -> Any:
        def call() -> Any:
            return stock(self, inputs, kwargs, device_ids)

        return traced_scatter(call, (inputs, kwargs), device_ids, self.dim, paired=True)

    return scatter


def trace_parallel_gather(stock: Any, patch: Patch) -> Any:
    def gather(self: Any, outputs: Any, output_device: Any) -> Any:
        def call() -> Any:
            return stock(self, outputs, output_device)

        return traced_gather(call, outputs, output_device, self.dim)

    return gather
