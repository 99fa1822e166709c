"""Counts each batch, with its shapes and samples, for the step that runs it.

A loop may fetch ahead, as Accelerate and prefetch threads do, or skip batches, as at a resume. So a
fetched batch waits until an outermost forward call is given it. We know it there by its tensors,
or after a copy to a device by their shapes, and otherwise take the oldest.
"""

import functools
import math
from collections import deque
from typing import Any, NamedTuple

from torch import Tensor

from otelprof._core import attributes as names
from otelprof._core.guard import guard, pass_on_if_signalled
from otelprof._core.model import Attributes
from otelprof._hooks import loop
from otelprof._hooks.torch.uncompiled import uncompiled
from otelprof._record.annotations import encode_counts
from otelprof._record.current import current
from otelprof._record.tables import thread_lane
from otelprof._record.values import leaves_of

_MAX_TENSORS = 64
_MAX_WAITING = 1024
_MAX_SOURCES = 32
# Past these, batches that no call was seen to take were skipped, not fetched ahead or accumulated.
_MAX_AHEAD, _MAX_ACCUMULATED = 8, 64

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
    return tuple(shape for _, shape in arrays_in(batch))


def arrays_in(value: object) -> list[tuple[int, tuple[int, ...]]]:
    """The id and the shape of each. An id may be given out again, but hardly with its shape."""
    found = []
    for leaf in leaves_of(value):
        if hasattr(type(leaf), "shape") and not getattr(leaf, "is_nested", False):
            shape = leaf.shape  # type: ignore[attr-defined]
            if isinstance(shape, tuple) and all(type(size) is int for size in shape):
                found.append((id(leaf), tuple(shape)))
    return found[:_MAX_TENSORS]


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


class _Batch(NamedTuple):
    size: _Size
    arrays: frozenset[tuple[int, tuple[int, ...]]]


class Source:
    """One pass over a loader, or a queue that a thread fills with batches."""

    def __init__(self, batch_size: object = None) -> None:
        self.in_background = False
        self._batch_size = batch_size if type(batch_size) is int else None
        self._latest = _Size((), None)
        self._batches: deque[_Batch] = deque(maxlen=_MAX_WAITING)
        # It has shown that the loop runs each batch as it comes, so none needs to wait.
        self._is_prompt = self._is_exhausted = False
        # A fetch since the last call says that the next call has a new batch. A backward pass
        # only says that it may.
        self._fetched = self._passed = False
        self._running: frozenset[tuple[int, tuple[int, ...]]] = frozenset()
        # In this step: whether it was used at all, the batches counted, and if any was recognised.
        self._active, self._counted, self._recognised = False, 0, False

    @uncompiled
    def add(self, batch: object) -> None:
        try:
            journal, session = current.journal, current.session
            if journal is None or session is None or not (shapes := _shapes_in(batch)):
                return
            if loop.claimed_by() == "jax":  # Its calls show which step runs the batch.
                return
            if shapes != self._latest.shapes:
                self._latest = _size_of(shapes, self._batch_size)
            self.in_background = thread_lane.ident != current.stepping_thread
            if self._is_prompt and session.in_step and not self.in_background:
                # At once, so that a step that hangs or runs out of memory shows what it was given.
                journal.repeat(self._latest.note)
                return
            self._batches.append(_Batch(self._latest, frozenset(arrays_in(batch))))
            self._active = True
            self._fetched = self._fetched or not self.in_background
            if self not in waiting:
                waiting.append(self)
        except Exception:
            with guard("reading a batch's shapes"):
                raise

    def end(self) -> None:
        self._is_exhausted, self._fetched = True, not self.in_background

    def count_given(self, arrays: list[tuple[int, tuple[int, ...]]]) -> None:
        batches = list(self._batches)
        newest_first = reversed(range(len(batches)))
        at = next((at for at in newest_first if not batches[at].arrays.isdisjoint(arrays)), None)
        is_due = self._fetched or (self.in_background and not self._counted)
        if at is None and (is_due or (self._passed and self._running.isdisjoint(arrays))):
            given = {shape for _, shape in arrays}
            alike = (
                at for at, batch in enumerate(batches) if given.intersection(batch.size.shapes)
            )
            at = next(alike, None)
        self._fetched = self._passed = False
        if at is not None:
            self._recognised = True
            self._is_prompt = len(batches) == 1 and not self._counted and not self._is_exhausted
            self._drop(at)
        if batches and (at is not None or is_due):
            self._running = self._batches[0].arrays
            self._count(1)

    def note_backward(self) -> None:
        self._passed = True

    def end_step(self) -> None:
        left = len(self._batches)
        if not self._active:
            self._drop(left)  # The loop has left this loader.
        elif self.in_background:
            self._count(min(left, 1) if not self._counted else 0)
        elif not self._counted:  # The loop calls no module that we see.
            self._is_prompt = left == 1
            self._count(left)
        elif not self._recognised and left <= _MAX_ACCUMULATED:
            self._count(max(left - (not self._is_exhausted), 0))
        elif left > _MAX_AHEAD:
            self._drop(left - 1)
        self._active, self._counted, self._recognised, self._passed = False, 0, False, True

    @property
    def is_empty(self) -> bool:
        return not self._batches

    def _drop(self, count: int) -> None:
        for _ in range(count):
            self._batches.popleft()

    def _count(self, count: int) -> None:
        for _ in range(count):
            note = self._batches.popleft().size.note
            self._active, self._counted = True, self._counted + 1
            if current.journal is not None:
                current.journal.repeat(note)


# The sources that have had a batch wait in this step.
waiting: deque[Source] = deque(maxlen=_MAX_SOURCES)


@uncompiled
def before_forward(args: object, kwargs: object) -> None:
    if thread_lane.ident == current.stepping_thread:
        with guard("finding a step's batch"):
            if sources := [source for source in list(waiting) if not source.is_empty]:
                arrays = arrays_in((args, kwargs))
                for source in sources:
                    source.count_given(arrays)


@uncompiled
def before_backward() -> None:
    for source in list(waiting):
        source.note_backward()


def end_step() -> None:
    for source in list(waiting):
        source.end_step()
        if source.is_empty:
            waiting.remove(source)
