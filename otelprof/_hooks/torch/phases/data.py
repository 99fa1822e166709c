"""The wait for a `DataLoader`, and the shapes and size of what it gave the step."""

import functools
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from otelprof._core import attributes as names
from otelprof._core.guard import guard, pass_on_if_signalled
from otelprof._core.model import Attributes
from otelprof._hooks.patching import Patch
from otelprof._hooks.torch.phases.timing import Phase, thread, timed_as
from otelprof._hooks.torch.uncompiled import see_through, uncompiled
from otelprof._record.annotations import encode_counts
from otelprof._record.current import current
from otelprof._record.values import leaves_of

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


class _Size:
    __slots__ = ("batch_size", "note", "shapes")

    def __init__(self, shapes: _Shapes, batch_size: int | None) -> None:
        self.shapes, self.batch_size = shapes, batch_size
        leading = next((shape[:2] for shape in shapes if shape), (0,))
        # A time-major batch has its samples along the second dimension.
        samples = batch_size if batch_size and batch_size in leading else leading[0]
        counts: Attributes = (
            (names.BATCH_SHAPES, tuple(f"[{','.join(map(str, shape))}]" for shape in shapes)),
            (names.BATCH_ELEMENTS, sum(map(math.prod, shapes))),
        )
        self.note = encode_counts((*counts, (names.SAMPLES, samples)) if samples else counts)


_size_of = functools.lru_cache(maxsize=256)(_Size)
_latest = _Size((), None)


@uncompiled
def _note_batch(batch: object, iterator: Any) -> None:
    """At once, so that a step that hangs or runs out of memory shows what it was given."""
    global _latest
    try:
        if (journal := current.journal) is not None and (shapes := _shapes_in(batch)):
            given = getattr(iterator._index_sampler, "batch_size", None)
            size, batch_size = _latest, given if type(given) is int else None
            if shapes != size.shapes or batch_size != size.batch_size:
                size = _latest = _size_of(shapes, batch_size)
            journal.repeat(size.note)
    except Exception:
        with guard("reading a batch's shapes"):
            raise


def time_fetch(fetch: Callable[[Any], Any], patch: Patch) -> Callable[[Any], Any]:
    @see_through
    def next_batch(iterator: Any) -> Any:
        if is_dynamo_compiling() or not patch.active or current.journal is None:
            return fetch(iterator)
        if thread.inside == "data":  # A data set that reads from a loader of its own.
            return fetch(iterator)
        batch = _DATA.run(fetch, (iterator,), {})
        _note_batch(batch, iterator)
        return batch

    return next_batch


time_start = timed_as(_DATA)
