"""The wait for a `DataLoader`, and the shapes and size of what it gave the step."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils.data import dataloader

from otelprof import _attributes as names
from otelprof._guard import guard
from otelprof._model import Attributes
from otelprof._patching import Patches
from otelprof._record.annotations import annotate_step, before_step_ends
from otelprof._record.current import current
from otelprof._record.values import leaves_of
from otelprof._torch.phases.timing import Phase, thread, timed_as
from otelprof._torch.uncompiled import see_through, uncompiled

_DATA = Phase("data")
_MAX_TENSORS = 64

_Shapes = tuple[tuple[int, ...], ...]


def _shapes_in(batch: Any) -> _Shapes:
    kind = type(batch)
    items = batch.values() if kind is dict else batch if kind in (list, tuple) else (batch,)
    shapes = []
    for item in itertools.islice(items, _MAX_TENSORS):
        if type(item) is not torch.Tensor or item.is_nested:
            return _shapes_in_any(batch)
        shapes.append(item.shape)
    return tuple(shapes)


def _shapes_in_any(batch: object) -> _Shapes:
    shapes = []
    for leaf in leaves_of(batch):
        if hasattr(type(leaf), "shape") and not getattr(leaf, "is_nested", False):
            shape = leaf.shape  # type: ignore[attr-defined]
            if isinstance(shape, tuple) and all(type(size) is int for size in shape):
                shapes.append(tuple(shape))
    return tuple(shapes[:_MAX_TENSORS])


@functools.lru_cache(maxsize=256)
def _measure(shapes: _Shapes, batch_size: int | None) -> tuple[tuple[str, ...], int, int]:
    """A batch's shapes as text, its elements and its samples."""
    leading = next((shape[:2] for shape in shapes if shape), (0,))
    # A time-major batch has its samples along the second dimension.
    samples = batch_size if batch_size is not None and batch_size in leading else leading[0]
    texts = tuple(f"[{','.join(map(str, shape))}]" for shape in shapes)
    return texts, sum(map(math.prod, shapes)), samples


class _Batches:
    """What was loaded since the last step ended. With `step_range`, that is between steps."""

    def __init__(self) -> None:
        self._clear()

    def _clear(self) -> None:
        self._largest: tuple[int, tuple[str, ...]] = (-1, ())
        self._elements = self._samples = 0

    @uncompiled
    def add(self, batch: object, iterator: Any) -> None:
        try:
            if shapes := _shapes_in(batch):
                size = getattr(iterator._index_sampler, "batch_size", None)
                texts, elements, samples = _measure(shapes, size if type(size) is int else None)
                self._elements += elements
                self._samples += samples
                if elements > self._largest[0]:
                    self._largest = (elements, texts)
        except Exception:
            with guard("reading a batch's shapes"):
                raise

    def report(self) -> None:
        if shapes := self._largest[1]:
            counts: Attributes = (
                (names.BATCH_SHAPES, shapes),
                (names.BATCH_ELEMENTS, self._elements),
            )
            if self._samples:
                counts += ((names.SAMPLES, self._samples),)
            self._clear()
            annotate_step(counts, add=True)


def install(patches: Patches) -> None:
    batches = _Batches()

    def timed(fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @see_through
        def next_batch(iterator: Any) -> Any:
            if is_dynamo_compiling() or not patches.active or current.journal is None:
                return fetch(iterator)
            if thread.inside == "data":  # A data set that reads from a loader of its own.
                return fetch(iterator)
            batch = _DATA.finish(_DATA.begin(), fetch, (iterator,), {})
            batches.add(batch, iterator)
            return batch

        return next_batch

    patches.wrap(dataloader._BaseDataLoaderIter, "__next__", timed)
    # This is where workers are started.
    patches.wrap(dataloader.DataLoader, "__iter__", timed_as(_DATA, patches))
    patches.on_undo(before_step_ends(batches.report))
