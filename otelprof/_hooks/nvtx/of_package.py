"""Captures the `nvtx` package. Each call goes to the package first, so its errors stay its own."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from otelprof._core import attributes as names
from otelprof._core.attributes import NVTX_DOMAIN
from otelprof._core.frames import uncounted
from otelprof._core.guard import guard
from otelprof._core.model import Attributes
from otelprof._hooks.nvtx import stacks, started
from otelprof._hooks.patching import Patches
from otelprof._record import ranges
from otelprof._record.annotations import record_event
from otelprof._record.compiling import compiling
from otelprof._record.current import current
from otelprof._record.decorate import decorate
from otelprof._record.values import attributes_of

_UNNAMED = "(unnamed)"


class _Call:
    """What the package's functions take, in their order."""

    def __init__(
        self,
        message: Any = None,
        color: object = None,
        domain: str | None = None,
        category: object = None,
        payload: object = None,
        **newer: object,
    ) -> None:
        self.message: str = message or _UNNAMED
        self.domain = domain
        self.attributes: Attributes = ()
        if domain is not None or category is not None or payload is not None:
            with guard("reading an NVTX call"):
                self.attributes = attributes_of(
                    {
                        NVTX_DOMAIN: domain,
                        names.ARGS_PREFIX + "category": category,
                        names.ARGS_PREFIX + "payload": payload,
                    }
                )

    def push(self) -> None:
        stacks.domains()[self.domain].push(self.message, self.attributes, captured=True)

    def mark(self) -> None:
        record_event(self.message, self.attributes)

    def start(self, tool_id: int, scope: object) -> int:
        return started.start(self.message, tool_id, self.attributes, scope)


def _then(patches: Patches, record: Callable[..., Any]) -> Callable[[Any], Any]:
    """For `Patches.wrap`: call the function, then `record(its result, *its arguments)`."""

    def wrapper_of(function: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            outcome = function(*args, **kwargs)
            if not compiling() and patches.active and current.journal is not None:
                with guard("capturing an NVTX call"):
                    replacement = record(outcome, *args, **kwargs)
                    return outcome if replacement is None else replacement
            return outcome

        return uncounted(call)

    return wrapper_of


def _rebind(replacements: list[tuple[object, object]]) -> None:
    """Replace functions under every name that a module has imported them as."""
    new_by_id = {id(old): new for old, new in replacements}
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Asking a lazy module for its `__dict__` would load it.
            namespace = object.__getattribute__(module, "__dict__")
            if not new_by_id.keys().isdisjoint(map(id, list(namespace.values()))):
                for name, value in list(namespace.items()):
                    if id(value) in new_by_id:
                        namespace[name] = new_by_id[id(value)]


def _capture_functions(nvtx: Any, patches: Patches) -> None:
    default_domain = nvtx._lib.lib.DomainHandle()

    def push_range(_: None, *args: Any, **kwargs: Any) -> None:
        _Call(*args, **kwargs).push()

    def pop_range(_: None, domain: str | None = None) -> None:
        stacks.domains()[domain].pop()

    def mark(_: None, *args: Any, **kwargs: Any) -> None:
        _Call(*args, **kwargs).mark()

    def start_range(range_id: Any, *args: Any, **kwargs: Any) -> tuple[int, object]:
        # With no tool the id is None. Ours must suit `end_range` even after the profiler stops.
        tool_id, domain = range_id or (0, default_domain)
        return _Call(*args, **kwargs).start(tool_id, domain), domain

    def end_range(_: None, range_id: Any) -> None:
        if range_id is not None:
            started.end(*range_id)

    pairs: list[tuple[object, object]] = []
    for record in (push_range, pop_range, mark, start_range, end_range):
        function = getattr(nvtx, record.__name__)
        pairs.append((function, functools.wraps(function)(_then(patches, record)(function))))
    _rebind(pairs)
    patches.on_undo(lambda: _rebind([(new, old) for old, new in pairs]))


def _capture_annotate(nvtx: Any, patches: Patches) -> None:
    def enter(_: object, annotation: Any) -> None:
        _Call(*annotation.init_args).push()

    def leave(_: object, annotation: Any, kind: object, error: Any, traceback: object) -> None:
        stacks.domains()[annotation.init_args[2]].pop(error)

    def call(decorated: Any, annotation: Any, func: Any) -> Any:
        # With no tool the package hands back what it was given. A class, a jitted function or a
        # cached property would not be one any more inside our wrapper.
        inner = getattr(decorated, "__func__", decorated)
        if not (inspect.isfunction(inner) or inspect.isbuiltin(inner)):
            return None
        message, *rest = annotation.init_args
        given = _Call(message or getattr(func, "__name__", None), *rest)
        span = ranges.range(given.message, attributes=dict(given.attributes) or None)
        return decorate(decorated, ranges.CapturedRange(span))

    patches.wrap(nvtx.annotate, "__enter__", _then(patches, enter))
    patches.wrap(nvtx.annotate, "__exit__", _then(patches, leave))
    patches.wrap(nvtx.annotate, "__call__", _then(patches, call))


def _call_on(domain: Any, attributes: Any, given: dict[str, Any]) -> _Call | None:
    """With no tool, all domains are one nameless object, and prepared attributes are None."""
    name = getattr(domain, "name", None)
    if attributes is None:
        return _Call(domain=name, **given) if "message" in given else None
    message = getattr(attributes.message, "string", None)
    return _Call(message, None, name, attributes.category or None, attributes.payload)


def _capture_domains(nvtx: Any, patches: Patches) -> None:
    def push_range(_: None, domain: Any, attributes: Any = None, **given: Any) -> None:
        if call := _call_on(domain, attributes, given):
            call.push()
        else:
            stacks.domains()[getattr(domain, "name", None)].push(None, captured=True)

    def pop_range(_: None, domain: Any) -> None:
        stacks.domains()[getattr(domain, "name", None)].pop()

    def mark(_: None, domain: Any, attributes: Any = None, **given: Any) -> None:
        if call := _call_on(domain, attributes, given):
            call.mark()

    def start_range(tool_id: int, domain: Any, attributes: Any = None, **given: Any) -> int | None:
        call = _call_on(domain, attributes, given)
        return None if call is None else call.start(tool_id, domain)

    def end_range(_: None, domain: Any, range_id: int) -> None:
        started.end(range_id, domain)

    for name in ("Domain", "DummyDomain"):
        if owner := getattr(nvtx._lib, name, None):
            for record in (push_range, pop_range, mark, start_range, end_range):
                patches.wrap(owner, record.__name__, _then(patches, record))


def capture_package(nvtx: Any, patches: Patches) -> None:
    # The job may have a module of its own by this name, and NVTX_DISABLE turns the package off.
    if hasattr(nvtx, "_lib") and nvtx.enabled():
        _capture_functions(nvtx, patches)
        _capture_annotate(nvtx, patches)
        _capture_domains(nvtx, patches)
