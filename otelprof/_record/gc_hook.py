"""Times garbage collection."""

import gc
from collections.abc import Callable
from time import monotonic_ns

from otelprof._guard import guard
from otelprof._record.annotations import record_interval

# Most collections take microseconds, and recording those would cost as much as they do.
_WORTH_RECORDING_NS = 100_000
_began_ns = 0


def _on_collection(stage: str, info: dict[str, int]) -> None:
    global _began_ns
    now = monotonic_ns()
    if stage == "start":
        _began_ns = now
    elif _began_ns and now - _began_ns >= _WORTH_RECORDING_NS:
        with guard("timing garbage collection"):
            record_interval(
                f"gc: generation {info['generation']}", "gc", now - _began_ns, phase="gc"
            )


def install() -> Callable[[], None]:
    global _began_ns
    _began_ns = 0
    gc.callbacks.append(_on_collection)
    return lambda: gc.callbacks.remove(_on_collection)
