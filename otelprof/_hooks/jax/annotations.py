"""JAX's annotations, which also go to the journal, and so are there outside windows too."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from typing_extensions import Self

from otelprof._core import attributes as names
from otelprof._core.guard import guard, ignoring
from otelprof._hooks import loop
from otelprof._hooks.jax.windows import enter_range, leave_range
from otelprof._hooks.patching import Patch
from otelprof._record.annotations import annotate_step
from otelprof._record.current import RunningSession, current
from otelprof._record.ranges import Range, describe
from otelprof._record.steps import step_number

_Function = TypeVar("_Function", bound=Callable[..., Any])
_JaxAnnotation = jax.profiler.TraceAnnotation
_JaxStepAnnotation = jax.profiler.StepTraceAnnotation


@functools.lru_cache(maxsize=4096)
def _range(name: str) -> Range:
    # It reaches JAX's profiler as the annotation itself.
    return Range(name, passed=False)


class _Entry:
    """The journal's side of an annotation. `set_metadata` can add keywords while it is open."""

    __slots__ = ("__weakref__", "_changed", "_session", "event", "keywords", "name")

    def __init__(self, name: str, keywords: dict[str, Any]) -> None:
        self.name, self.keywords = name, keywords
        self.event: Any = None
        self._changed = False
        self._session: RunningSession | None = None

    def add(self, keywords: dict[str, Any]) -> None:
        self.keywords.update(keywords)
        self._changed = True

    def begin_range(self) -> None:
        if current.journal is None:
            return
        if self.keywords:
            _range(self.name).begin(describe(None, self.keywords))
        else:
            _range(self.name).__enter__()

    def begin_step(self) -> None:
        with guard("beginning a step"):
            current.wake()
            loop.session_for("jax")
        session = current.session
        if session is not None and session.begin_step(self._number(session), self):
            self._session = session
            self._describe_step()
        else:
            self.begin_range()

    def end(self, kind: Any, error: BaseException | None) -> None:
        session, self._session = self._session, None
        if session is not None:
            if self._changed:
                self._describe_step()
            session.end_step(error)
        elif current.journal is not None:
            if self._changed:
                _range(self.name).end(describe(None, self.keywords), error)
            else:
                _range(self.name).__exit__(kind, error, None)

    def _number(self, session: RunningSession) -> int:
        given = self.keywords.get("step_num")
        if given is not None and session.window.has_guest:
            # JAX prints it, even an array, and the steps in its file go by what it prints.
            with ignoring(ValueError):
                given = int(str(given))
        number = None if given is None else step_number(given)
        return session.step_num + session.numbers_own_steps if number is None else number

    def _describe_step(self) -> None:
        keywords = {key: value for key, value in self.keywords.items() if key != "step_num"}
        annotate_step(describe(None, {names.ARGS_PREFIX + "name": self.name, **keywords}))


class TraceAnnotation(_JaxAnnotation):  # type: ignore[misc,valid-type]
    """`jax.profiler.TraceAnnotation`, and a span whose attributes are the keywords."""

    def __init__(self, name: str, /, **kwargs: Any) -> None:
        _JaxAnnotation.__init__(self, name, **kwargs)
        self.__entry = _Entry(name, kwargs)

    def set_metadata(self, **kwargs: Any) -> None:
        _JaxAnnotation.set_metadata(self, **kwargs)
        self.__entry.add(kwargs)

    def __enter__(self) -> Self:
        self.__entry.begin_range()
        return self

    def __exit__(self, kind: Any = None, error: Any = None, traceback: Any = None) -> None:
        _JaxAnnotation.__exit__(self, kind, error, traceback)
        self.__entry.end(kind, error)


class StepTraceAnnotation(_JaxStepAnnotation):  # type: ignore[misc,valid-type]
    """`jax.profiler.StepTraceAnnotation`, and step `step_num` of the profiler that is running.

    With no `step_num` it is the next step. Inside another step annotation it is a range.
    """

    def __init__(self, name: str, **kwargs: Any) -> None:
        # JAX's event starts when it is made, and entering may be what starts a window. So the base
        # stays empty, and the event is made on entering.
        if not isinstance(name, str):
            raise TypeError(f"a step annotation's name must be a str, not {type(name).__name__}")
        self.__entry = _Entry(name, kwargs)

    def set_metadata(self, **kwargs: Any) -> None:
        if self.__entry.event is not None:
            self.__entry.event.set_metadata(**kwargs)
        self.__entry.add(kwargs)

    def __enter__(self) -> Self:
        entry = self.__entry
        entry.begin_step()
        entry.event = enter_range(entry.name, _r=1, **entry.keywords)
        return self

    def __exit__(self, kind: Any = None, error: Any = None, traceback: Any = None) -> None:
        event, self.__entry.event = self.__entry.event, None
        if event is not None:
            leave_range(event)
            self.__entry.end(kind, error)


def follow_stock_steps(make_stock: Any, patch: Patch) -> Any:
    """Let `jax.profiler.StepTraceAnnotation` drive steps too, however it was imported."""

    def make(self: Any, name: str, **kwargs: Any) -> None:
        if type(self) is _JaxStepAnnotation:
            # Unlike patched methods, its class stays with it if it ends after the profiler.
            self.__class__ = StepTraceAnnotation
            StepTraceAnnotation.__init__(self, name, **kwargs)
        else:
            make_stock(self, name, **kwargs)

    return make


def annotate_function(
    func: _Function, name: str | None = None, **decorator_kwargs: Any
) -> _Function:
    """`jax.profiler.annotate_function`, and a span for each call."""
    title = name or getattr(func, "__qualname__", None) or func.__name__

    @functools.wraps(func)
    def annotated(*args: Any, **kwargs: Any) -> Any:
        with TraceAnnotation(title, **decorator_kwargs):
            return func(*args, **kwargs)

    return cast(_Function, annotated)
