"""The wait for a `DataLoader`, and the shapes and size of what it gave the step."""

import functools
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.data import dataloader

from otelprof import _attributes as names
from otelprof._guard import guard, pass_on_if_signalled
from otelprof._model import Attributes
from otelprof._patching import Patches
from otelprof._record.annotations import annotate_step, before_step_ends, step_annotator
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
    shapes: _Shapes = ()
    try:
        for item in items:
            if type(item) is not Tensor or len(shapes) == _MAX_TENSORS:
                return _shapes_in_any(batch)
            shapes += (item.shape,)
    except RuntimeError as error:  # A nested tensor has no one shape.
        pass_on_if_signalled(error)
        return _shapes_in_any(batch)
    return shapes


def _shapes_in_any(batch: object) -> _Shapes:
    shapes = []
    for leaf in leaves_of(batch):
        if hasattr(type(leaf), "shape") and not getattr(leaf, "is_nested", False):
            shape = leaf.shape  # type: ignore[attr-defined]
            if isinstance(shape, tuple) and all(type(size) is int for size in shape):
                shapes.append(tuple(shape))
    return tuple(shapes[:_MAX_TENSORS])


def _counts(shapes: tuple[str, ...], elements: int, samples: int) -> Attributes:
    counts: Attributes = ((names.BATCH_SHAPES, shapes), (names.BATCH_ELEMENTS, elements))
    return (*counts, (names.SAMPLES, samples)) if samples else counts


class _Size:
    __slots__ = ("annotate", "batch_size", "elements", "samples", "shapes", "texts")

    def __init__(self, shapes: _Shapes, batch_size: int | None) -> None:
        self.shapes, self.batch_size = shapes, batch_size
        leading = next((shape[:2] for shape in shapes if shape), (0,))
        # A time-major batch has its samples along the second dimension.
        self.samples = batch_size if batch_size and batch_size in leading else leading[0]
        self.texts = tuple(f"[{','.join(map(str, shape))}]" for shape in shapes)
        self.elements: int = sum(map(math.prod, shapes))
        self.annotate = step_annotator(_counts(self.texts, self.elements, self.samples))


_size_of = functools.lru_cache(maxsize=256)(_Size)


class _Batches:
    """What was loaded since the last step ended. With `step_range`, that is between steps."""

    def __init__(self) -> None:
        self._latest = _Size((), None)
        self._largest: _Size | None = None
        self._elements = self._samples = 0

    @uncompiled
    def add(self, batch: object, iterator: Any) -> None:
        try:
            if shapes := _shapes_in(batch):
                given = getattr(iterator._index_sampler, "batch_size", None)
                size, batch_size = self._latest, given if type(given) is int else None
                if shapes != size.shapes or batch_size != size.batch_size:
                    size = self._latest = _size_of(shapes, batch_size)
                self._elements += size.elements
                self._samples += size.samples
                if self._largest is None or size.elements > self._largest.elements:
                    self._largest = size
        except Exception:
            with guard("reading a batch's shapes"):
                raise

    def report(self) -> None:
        largest, elements, samples = self._largest, self._elements, self._samples
        if largest is not None:
            self._largest, self._elements, self._samples = None, 0, 0
            if elements == largest.elements and samples == largest.samples:
                largest.annotate()
            else:
                annotate_step(_counts(largest.texts, elements, samples), add=True)


def install(patches: Patches) -> None:
    batches = _Batches()

    def timed(fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @see_through
        def next_batch(iterator: Any) -> Any:
            if is_dynamo_compiling() or not patches.active or current.journal is None:
                return fetch(iterator)
            if thread.inside == "data":  # A data set that reads from a loader of its own.
                return fetch(iterator)
            batch = _DATA.run(fetch, (iterator,), {})
            batches.add(batch, iterator)
            return batch

        return next_batch

    patches.wrap(dataloader._BaseDataLoaderIter, "__next__", timed)
    # This is where workers are started.
    patches.wrap(dataloader.DataLoader, "__iter__", timed_as(_DATA, patches))
    patches.on_undo(before_step_ends(batches.report))
