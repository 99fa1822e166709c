"""Keeps torch.compile from compiling our hooks when code that it has given up on calls them.

These marks are on code objects and need no import of the compiler. They do not stop it from
tracing into a function that compiled code calls, so hooks also check `is_dynamo_compiling`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from otelprof._core.frames import uncounted

_Function = TypeVar("_Function", bound=Callable[..., Any])
_frames = torch._C._dynamo.eval_frame


def _skip(function: _Function, with_callees: bool) -> _Function:
    if hasattr(_frames, "set_code_exec_strategy"):
        action = _frames._FrameAction
        callees = action.SKIP if with_callees else action.DEFAULT
        strategy = _frames._FrameExecStrategy(action.SKIP, callees)
        _frames.set_code_exec_strategy(function.__code__, strategy)
    else:
        _frames.skip_code(function.__code__)
    return function


def uncompiled(function: _Function) -> _Function:
    """For a function that runs only our code: nothing under it is compiled."""
    return _skip(function, with_callees=True)


def see_through(function: _Function) -> _Function:
    """For a wrapper: it is not compiled, and what it calls is treated as without it."""
    return _skip(uncounted(function), with_callees=False)


@see_through
def compiler_is_watching() -> bool:
    """Whether this thread is somewhere under a call of a compiled function."""
    callback = _frames.set_eval_frame(None)
    _frames.set_eval_frame(callback)
    return callback is not None
