"""The optimizer phase: `step` and `zero_grad`, which torch runs under a `record_function`.

Patching `step` would miss every optimizer whose scheduler already holds the method. torch's
optimizer hooks are not called after an exception, and the compiler would trace them.
"""

from collections.abc import Callable
from typing import Any

from torch.autograd.profiler import record_function
from torch.compiler import is_dynamo_compiling

from otelprof._hooks.patching import Patches
from otelprof._hooks.torch.phases.timing import Entry, Phase, thread
from otelprof._hooks.torch.uncompiled import see_through
from otelprof._record.annotations import before_step_ends

_PHASES = {
    "Optimizer.step": Phase("optimizer"),
    "Optimizer.zero_grad": Phase("optimizer", "phase: optimizer (zero_grad)"),
}
# Optimizers that wrap others count once, and the compiler's tracing not at all.
_NOT_THE_JOBS = ("optimizer", "compile")

_MAX_NAMES = 1024
# What `_PHASES` says of each whole name that has been seen.
_phase_by_name: dict[str, Phase | None] = {}
# The `record_function`s that are in a phase, with the thread that is in each.
_open: dict[object, tuple[Phase, Entry, int]] = {}


def _phase_of(name: str) -> Phase | None:
    if len(_phase_by_name) >= _MAX_NAMES:
        _phase_by_name.clear()
    phase = _phase_by_name[name] = _PHASES.get(name.partition("#")[0])
    return phase


def _end_with_step() -> None:
    """When an optimizer's hook ends the step, it ends this phase too."""
    for scope, (phase, entry, owner) in reversed(_open.copy().items()):
        if owner == thread.ident:
            del _open[scope]
            phase.end(entry)


def _ending(leave: Callable[..., Any]) -> Callable[..., Any]:
    @see_through
    def leave_and_end(scope: Any, *failure: Any, **kwargs: Any) -> Any:
        # A subclass may not be hashable, and torch's optimizers use none.
        if not is_dynamo_compiling() and type(scope) is record_function and scope in _open:
            # No call between these, for a signal's exception to come out of.
            phase, entry, _ = _open[scope]
            del _open[scope]
            thread.inside = entry[0]
            phase.end(entry, failure[1] if len(failure) > 1 else None)
        return leave(scope, *failure, **kwargs)

    return leave_and_end


def install(patches: Patches) -> None:
    def beginning(enter: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @see_through
        def enter_and_begin(scope: Any) -> Any:
            entered = enter(scope)
            if is_dynamo_compiling() or not patches.active or type(scope) is not record_function:
                return entered
            if type(name := scope.name) is str:
                phase = _phase_by_name[name] if name in _phase_by_name else _phase_of(name)
                if phase is not None and thread.inside not in _NOT_THE_JOBS:
                    _open[scope] = phase, phase.begin(), thread.ident
            return entered

        return enter_and_begin

    patches.wrap(record_function, "__exit__", _ending)
    patches.wrap(record_function, "__enter__", beginning)
    patches.on_undo(_open.clear)
    patches.on_undo(before_step_ends(_end_with_step, _open))
    patches.on_undo(_end_with_step)
