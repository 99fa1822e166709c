"""The optimizer phase: `step` and `zero_grad`, which torch runs under a `record_function`.

Patching `step` would miss every optimizer whose scheduler already holds the method. torch's
optimizer hooks are not called after an exception, and the compiler would trace them.
"""

import threading
from collections.abc import Callable
from typing import Any

from torch.autograd.profiler import record_function
from torch.compiler import is_dynamo_compiling

from otelprof._patching import Patches
from otelprof._record.annotations import before_step_ends
from otelprof._torch.phases.timing import Entry, Phase, thread
from otelprof._torch.uncompiled import see_through

_STEP = Phase("optimizer")
_ZERO_GRAD = Phase("optimizer", "phase: optimizer (zero_grad)")
_TORCHS_NAMES = ("Optimizer.step#", "Optimizer.zero_grad#")
# Optimizers that wrap others count once, and the compiler's tracing not at all.
_NOT_THE_JOBS = ("optimizer", "compile")


class _Open(threading.local):
    def __init__(self) -> None:
        self.phases: list[tuple[object, Phase, Entry]] = []


_open = _Open()


def _end_with_step() -> None:
    """When an optimizer's hook ends the step, it ends this phase too."""
    if _open.phases and thread.inside == "optimizer":
        _, phase, entry = _open.phases.pop()
        phase.end(entry)


def _ending(leave: Callable[..., Any]) -> Callable[..., Any]:
    @see_through
    def leave_and_end(scope: Any, *failure: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and _open.phases and _open.phases[-1][0] is scope:
            _, phase, entry = _open.phases.pop()
            phase.end(entry, failure[1] if len(failure) > 1 else None)
        return leave(scope, *failure, **kwargs)

    return leave_and_end


def install(patches: Patches) -> None:
    def beginning(enter: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @see_through
        def enter_and_begin(scope: Any) -> Any:
            entered = enter(scope)
            if not is_dynamo_compiling() and patches.active:
                name = getattr(scope, "name", None)
                is_optimizer = type(name) is str and name.startswith(_TORCHS_NAMES)
                if is_optimizer and thread.inside not in _NOT_THE_JOBS:
                    phase = _STEP if scope.name.startswith(_TORCHS_NAMES[0]) else _ZERO_GRAD
                    _open.phases.append((scope, phase, phase.begin()))
            return entered

        return enter_and_begin

    patches.wrap(record_function, "__exit__", _ending)
    patches.wrap(record_function, "__enter__", beginning)
    patches.on_undo(before_step_ends(_end_with_step))
    patches.on_undo(_end_with_step)
