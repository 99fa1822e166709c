"""Times garbage collection, with callbacks that run no Python code.

A signal that arrives during a collection would have its handler run in such code, and the collector
discards its callbacks' exceptions. The job would miss a Ctrl-C or a timeout.
"""

import gc
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from time import monotonic_ns
from typing import Any

from otelprof._record.current import current
from otelprof._record.tables import thread_lane
from otelprof._spool.records import Interval, Label
from otelprof._spool.writer import lock

# Most collections take microseconds, and recording those would cost as much as they do.
_WORTH_RECORDING_NS = 100_000
_MAX_WAITING = 16_384

# The end, start, generation and lane of each collection that `flush` has not yet seen.
waiting: deque[tuple[int, int, int, int]] = deque(maxlen=_MAX_WAITING)


def flush() -> None:
    """A collection counts for the period in which it is written, so call this before one ends."""
    with lock:
        while waiting:
            ended_ns, began_ns, generation, lane = waiting[0]
            if began_ns and ended_ns - began_ns >= _WORTH_RECORDING_NS and current.journal:
                label = Label(f"gc: generation {generation}", "gc", "gc")
                current.journal.note(Interval(label, lane, ended_ns - began_ns, ()), ended_ns, 1)
            # Only now, so that a step that ends on another thread waits for the record.
            if waiting:
                waiting.popleft()


def _results(function: Callable[..., Any], *args: object) -> Iterator[Any]:
    return iter(partial(function, *args), None)


def install() -> Callable[[], None]:
    began_ns, details = deque([0], maxlen=1), {"stop": {"generation": 0}}
    collections = zip(
        _results(monotonic_ns),
        _results(began_ns.__getitem__, 0),
        map(itemgetter("generation"), _results(details.get, "stop")),
        _results(getattr, thread_lane, "number", 0),
        strict=False,
    )
    # A callback is given "start" or "stop". Reading that attribute advances its iterator.
    stages = {
        "start": property(partial(next, map(began_ns.append, _results(monotonic_ns)))),
        "stop": property(partial(next, map(waiting.append, collections))),
    }
    callbacks: list[Any] = [details.__setitem__, partial(getattr, type("Stages", (), stages)())]
    gc.callbacks.extend(callbacks)

    def undo() -> None:
        for callback in callbacks:
            gc.callbacks.remove(callback)

    return undo
