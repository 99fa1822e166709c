"""Ranges and marks. This is the hot path: a plain range allocates nothing and writes 32 bytes."""

import contextlib
import sys
from collections.abc import Callable, Mapping
from time import monotonic_ns
from types import TracebackType
from typing import Any, TypeVar

from otelprof._core.guard import guard, warn_once
from otelprof._core.model import Attributes, Kind
from otelprof._record import tables
from otelprof._record.compiling import compiling
from otelprof._record.current import current
from otelprof._record.decorate import decorate
from otelprof._record.failures import failure_of
from otelprof._record.tables import lane_number, tasks_with_lanes, thread_lane
from otelprof._record.values import attributes_of, describe_inputs, text
from otelprof._spool.records import Closed, Event, Label, Opened
from otelprof._spool.writer import Journal, edge_record, range_tags

_Function = TypeVar("_Function", bound=Callable[..., Any])
_NOTHING: Any = contextlib.nullcontext()


class Range:
    """A context manager and decorator. It holds no state, so threads and tasks can share one."""

    __slots__ = ("_label", "_name", "_passed", "begin_tag", "end_tag")

    def __init__(
        self, name: str, kind: Kind = "range", phase: str | None = None, passed: bool = True
    ) -> None:
        """A `passed` range also goes to the framework's profiler during a window."""
        self._name = text(name)
        self._passed = passed
        label = Label(self._name, kind, phase)
        number = tables.number_of(label)
        self._label = number or label
        self.begin_tag, self.end_tag = range_tags(number) if number else (0, 0)

    def __enter__(self) -> None:
        # A function that is held in a slot is quicker to call from a local than as a method.
        journal, is_compiling = current.journal, current.compiling
        if journal is None or is_compiling():
            return
        write, running_loop = journal.write, current.running_loop
        try:
            if current.bridge is None and self.begin_tag and running_loop() is None:
                write(edge_record(self.begin_tag, thread_lane.number, monotonic_ns()))
            else:
                self.begin()
        except BaseException as error:
            self._write_again(journal, error, self.begin_tag)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        journal, is_compiling = current.journal, current.compiling
        if journal is None or is_compiling():
            return
        # A task has had its lane since `__enter__`, which spares most jobs a look for the loop.
        if (
            kind is None
            and current.bridge is None
            and self.end_tag
            and not (tasks_with_lanes and current.running_loop())
        ):
            write = journal.write
            try:
                write(edge_record(self.end_tag, thread_lane.number, monotonic_ns()))
            except BaseException as trouble:
                self._write_again(journal, trouble, self.end_tag)
        else:
            self.end(error=error)

    def _write_again(self, journal: Journal, error: BaseException, tag: int) -> None:
        try:
            journal.retry_edge(error, tag, thread_lane.number)
        except BaseException as interrupt:
            # After a signal's exception nobody else will end this range. A second end is ignored.
            self.end(error=interrupt)
            raise

    def __call__(self, function: _Function) -> _Function:
        return decorate(function, self)

    def __reduce__(self) -> tuple[Any, ...]:
        # Its tags mean nothing in another process.
        return named, (self._name,)

    def begin(self, attributes: Attributes = (), lane: int = 0) -> None:
        journal, bridge = current.journal, current.bridge
        if journal is None:
            return
        with guard("recording a range"):
            lane = lane or lane_number()
            journal.note(Opened(self._label, lane, attributes), spans=1)
            if bridge is not None and self._passed:
                bridge.enter(lane, self._name)

    def end(
        self, attributes: Attributes = (), error: BaseException | None = None, lane: int = 0
    ) -> None:
        """End the innermost open range of this name."""
        journal, bridge = current.journal, current.bridge
        if journal is None:
            return
        with guard("recording a range"):
            lane = lane or lane_number()
            if bridge is not None and self._passed:
                bridge.leave(lane, self._name)
            ended_ns = monotonic_ns()
            journal.note(Closed(self._label, lane, attributes, failure_of(error)), ended_ns)


class _DescribedRange(Range):
    """A range with attributes. It lets go of the user's tensors once they are described."""

    __slots__ = ("_attributes", "_given", "_plain")

    def __init__(self, plain: Range, inputs: object, attributes: object) -> None:
        self._plain = plain
        self._attributes: Attributes = ()
        self._given: tuple[object, object] | None = (inputs, attributes)
        if current.journal is not None:
            self._describe()

    def _describe(self) -> None:
        given = self._given
        if given is not None:
            self._attributes, self._given = describe(*given), None

    def __enter__(self) -> None:
        if compiling():
            return
        if current.journal is not None:
            self._describe()
            self._plain.begin(self._attributes)
        elif self._given is not None:
            self._given = (None, self._given[1])

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._plain.__exit__(kind, error, traceback)

    def __call__(self, function: _Function) -> _Function:
        self._describe()
        return decorate(function, self)

    def __reduce__(self) -> tuple[Any, ...]:
        self._describe()
        return _DescribedRange, (self._plain, None, dict(self._attributes))


class CapturedRange:
    """For another library's annotation. A pickled copy does nothing, and needs no otelprof."""

    __slots__ = ("_range",)

    def __init__(self, span: Range) -> None:
        self._range = span

    def __enter__(self) -> None:
        self._range.__enter__()

    def __exit__(self, *failure: Any) -> None:
        self._range.__exit__(*failure)

    def __reduce__(self) -> tuple[Any, ...]:
        return contextlib.nullcontext, ()


def describe(inputs: object, attributes: object) -> Attributes:
    described: Attributes = ()
    with guard("reading a range's inputs and attributes"):
        if isinstance(attributes, Mapping):
            described = attributes_of(attributes)
        elif attributes is not None:
            warn_once(
                "attributes", f"attributes must be a mapping, not {type(attributes).__name__}"
            )
        if inputs is not None:
            described = describe_inputs(inputs) + described
    return described


_named: dict[str, Range] = {}
_MAX_NAMED = 4096


def named(name: str) -> Range:
    """The shared plain range of this name."""
    if type(name) is not str:
        name = text(name)
    found = _named.get(name)
    if found is None:
        if len(_named) >= _MAX_NAMED:
            _named.clear()
        found = _named[name] = Range(name)
    return found


def range(
    name: str, /, *, inputs: object = None, attributes: Mapping[str, object] | None = None
) -> Range:
    """Time a block or a function as a span. With no profiler running, it does nothing.

    `inputs` holds tensors in any nesting, and only their shapes, dtypes and device are read.
    """
    # This is `compiling()`, without the cost of calling it.
    if "torch._dynamo" in sys.modules and sys.modules["torch.compiler"].is_dynamo_compiling():
        return _NOTHING  # type: ignore[no-any-return]
    if inputs is None and attributes is None:
        return (type(name) is str and _named.get(name)) or named(name)
    return _DescribedRange(named(name), inputs, attributes)


def mark(
    name: str, /, *, inputs: object = None, attributes: Mapping[str, object] | None = None
) -> None:
    """Add an event to the innermost open range, or to the step. The arguments are `range`'s."""
    if compiling():
        return
    journal = current.journal
    if journal is not None:
        with guard("recording a mark"):
            journal.note(Event(text(name), lane_number(), describe(inputs, attributes)))
