"""`jax.debug`'s callback and print. Each stages one callback, as JAX's does, which also records."""

import copy
import functools
import inspect
import logging
import string
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import debugging

from otelprof._hooks.jax.debug_events import CallSite, calling_frame

_jax_callback, _jax_print = jax.debug.callback, jax.debug.print


def _options_of(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [one.name for one in parameters if one.kind is one.KEYWORD_ONLY]


# They differ by version. Any other keyword is the user's.
_CALLBACK_OPTIONS, _PRINT_OPTIONS = _options_of(_jax_callback), _options_of(_jax_print)


def _in_pallas_kernel() -> bool:
    """A kernel can hold JAX's own print, but no callback."""
    frame: Any = sys._getframe() if "jax._src.pallas" in sys.modules else None
    while frame is not None and "/jax/_src/pallas/" not in frame.f_code.co_filename:
        frame = frame.f_back
    return frame is not None


def _name_of(callback: Any) -> str:
    while isinstance(callback, functools.partial):
        callback = callback.func
    name = getattr(callback, "__qualname__", None)
    return name if isinstance(name, str) else type(callback).__qualname__


def _stage_callback(
    options: dict[str, Any], /, callback: Any, *args: Any, otelprof_step: Any = None, **kwargs: Any
) -> None:
    if not callable(callback):
        _jax_callback(callback)  # It raises JAX's own error.
    site, name = CallSite("debug_callback", (args, kwargs)), _name_of(callback)

    def run(args: Any, kwargs: Any, step: object) -> None:
        if not site.runs_ahead:
            # First, because the user's callback may well end the job over what it is given.
            site.record(name, (args, kwargs), step)
            callback(*args, **kwargs)
            return
        # Whether the job waits for its device is up to the callback.
        try:
            callback(*args, **kwargs)
        finally:
            site.record(name, (args, kwargs), step, wait=False)

    _jax_callback(run, args, kwargs, otelprof_step, **options)


def _stage_print(
    options: dict[str, Any], /, fmt: str, *args: Any, otelprof_step: Any = None, **kwargs: Any
) -> None:
    if _in_pallas_kernel():
        _jax_print(fmt, *args, **kwargs, **options)
        return
    if not options.get("skip_format_check"):
        debugging.formatter.format(fmt, *args, **kwargs)
    has_fields = any(field is not None for _, field, _, _ in string.Formatter().parse(fmt))
    site, numpy_options = CallSite("debug_print", (args, kwargs)), np.get_printoptions()
    write = _logger() if options.get("_use_logging") else _write_line

    def run(args: Any, kwargs: Any, step: object) -> None:
        with np.printoptions(**numpy_options):
            message = (
                fmt.format(*args, **kwargs) if has_fields else " ".join([fmt, *map(str, args)])
            )
        site.record(message, (args, kwargs), step)
        write(message)

    passed = {name: value for name, value in options.items() if name in _CALLBACK_OPTIONS}
    _jax_callback(run, args, kwargs, otelprof_step, **passed)


def _write_line(message: str) -> None:
    sys.stdout.write(message + "\n")


def _logger() -> Callable[[str], None]:
    """What `jax.debug.log` does with a message."""
    logger, frame = debugging.logger, calling_frame()
    place = (frame.f_code.co_filename, frame.f_lineno)
    blank = logger.makeRecord(logger.name, logging.INFO, *place, "", (), None)

    def log(message: str) -> None:
        record = copy.copy(blank)
        record.msg = message
        logger.handle(record)

    return log


def _call(
    stage: Callable[..., None], known: list[str], first: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Both of JAX's forms: `f(first, ..., option=1)`, and `f(option=1)(first, ...)`."""
    options = {name: kwargs.pop(name) for name in known if name in kwargs}
    if first is not None:
        return stage(options, first, *args, **kwargs)
    if args or kwargs:
        raise TypeError(f"received unexpected arguments in the two-call form: {args=} {kwargs=}")
    return functools.partial(stage, options)


def debug_callback(
    callback: Callable[..., Any] | None = None, *args: Any, ordered: bool = False, **kwargs: Any
) -> Any:
    """`jax.debug.callback`, and a span event for each call.

    The keyword `otelprof_step`, which may be traced, ties the event to that step. Without it, the
    event goes to the step that dispatched the program.
    """
    return _call(_stage_callback, _CALLBACK_OPTIONS, callback, args, kwargs | {"ordered": ordered})


def debug_print(fmt: str | None = None, *args: Any, ordered: bool = False, **kwargs: Any) -> Any:
    """`jax.debug.print`, and a span event for each call. It also takes `otelprof_step`."""
    return _call(_stage_print, _PRINT_OPTIONS, fmt, args, kwargs | {"ordered": ordered})
