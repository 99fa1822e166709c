"""The compile phase: torch.compile's work on a frame, and what it leaves until first use."""

import contextlib
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from otelprof._core import attributes as names
from otelprof._core.guard import guard
from otelprof._core.model import Attributes
from otelprof._hooks.patching import Patch
from otelprof._hooks.torch.phases import forward
from otelprof._hooks.torch.phases.timing import Phase, thread
from otelprof._hooks.torch.uncompiled import see_through, uncompiled
from otelprof._record.annotations import annotate_step
from otelprof._record.values import text


@uncompiled
def _describe(code: object, compile_id: object) -> tuple[Phase, Attributes]:
    name = "compile"
    recompiled = bool(getattr(compile_id, "frame_compile_id", 0))
    attributes: Attributes = ((names.RECOMPILED, recompiled),)
    with guard("describing a compilation"):
        annotate_step(((names.COMPILATIONS, 1),), add=True)
        if isinstance(code, CodeType):
            function = text(getattr(code, "co_qualname", code.co_name))
            name = f"compile: {function}"
            attributes += (
                (names.CODE_FUNCTION, function),
                (names.CODE_FILE, text(code.co_filename)),
                (names.CODE_LINE, code.co_firstlineno),
            )
    return Phase("compile", name), attributes


def time_frame(convert: Callable[..., Any], patch: Patch) -> Callable[..., Any]:
    @see_through
    def timed(*args: Any, **kwargs: Any) -> Any:
        forward.before_tracing()
        if not patch.active or thread.inside == "compile":
            return convert(*args, **kwargs)
        code = args[0] if args else kwargs.get("code")
        phase, attributes = _describe(code, kwargs.get("compile_id"))
        entry = phase.begin(attributes)
        try:
            return convert(*args, **kwargs)
        finally:
            # The compiler raises to say that it skips a frame, which is no failure.
            phase.end(entry)

    return timed


def time_late_work(announce: Callable[..., Any], patch: Patch) -> Callable[..., Any]:
    """The backward graph's compilation, autotuning, and recording CUDA graphs."""

    @contextlib.contextmanager
    @see_through
    def timed(handler: Any, trigger: Any = None, *args: Any, **kwargs: Any) -> Iterator[None]:
        given = args if trigger is None else (trigger, *args)
        with announce(handler, *given, **kwargs):
            if not patch.active or thread.inside == "compile":
                yield
                return
            work = str(getattr(trigger, "name", "late")).lower().replace("_", " ")
            phase = Phase("compile", f"compile: {work}")
            entry = phase.begin()
            try:
                yield
            finally:
                phase.end(entry)

    return timed
