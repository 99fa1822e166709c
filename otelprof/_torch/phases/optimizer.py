"""The optimizer phase: `step` and `zero_grad`, which torch runs under a `record_function`.

Patching `step` would miss every optimizer whose scheduler already holds the method. torch's
optimizer hooks are not called after an exception, and the compiler would trace them.
"""

from collections.abc import Callable
from threading import get_ident
from typing import Any

from torch.autograd.profiler import record_function
from torch.compiler import is_dynamo_compiling

from otelprof._patching import Patches
from otelprof._record.annotations import before_step_ends
from otelprof._torch.phases.timing import Entry, Phase, thread
from otelprof._torch.uncompiled import see_through

_PHASES = {
    "Optimizer.step": Phase("optimizer"),
    "Optimizer.zero_grad": Phase("optimizer", "phase: optimizer (zero_grad)"),
}
# Optimizers that wrap others count once, and the compiler's tracing not at all.
_NOT_THE_JOBS = ("optimizer", "compile")

# By the id of the `record_function`, with the thread that is in it. Holding it keeps the id unique.
_open: dict[int, tuple[Phase, Entry, int, object]] = {}


def _end_with_step() -> None:
    """When an optimizer's hook ends the step, it ends this phase too."""
    for key, (phase, entry, owner, _) in reversed(_open.copy().items()):
        if owner == get_ident() and thread.inside == "optimizer":
            del _open[key]
            phase.end(entry)
            return


def _ending(leave: Callable[..., Any]) -> Callable[..., Any]:
    @see_through
    def leave_and_end(scope: Any, *failure: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and _open and (found := _open.get(key := id(scope))):
            # No call between these, for a signal's exception to come out of.
            del _open[key]
            thread.inside = found[1][0]
            found[0].end(found[1], failure[1] if len(failure) > 1 else None)
        return leave(scope, *failure, **kwargs)

    return leave_and_end


def install(patches: Patches) -> None:
    def beginning(enter: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @see_through
        def enter_and_begin(scope: Any) -> Any:
            entered = enter(scope)
            if not is_dynamo_compiling() and patches.active:
                name = getattr(scope, "name", None)
                phase = _PHASES.get(name.partition("#")[0]) if type(name) is str else None
                if phase is not None and thread.inside not in _NOT_THE_JOBS:
                    key, owner = id(scope), get_ident()
                    _open[key] = phase, phase.begin(), owner, scope
            return entered

        return enter_and_begin

    patches.wrap(record_function, "__exit__", _ending)
    patches.wrap(record_function, "__enter__", beginning)
    patches.on_undo(_open.clear)
    patches.on_undo(before_step_ends(_end_with_step, _open))
    patches.on_undo(_end_with_step)
