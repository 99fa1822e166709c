"""Waits, for a bounded time, for work that JAX has dispatched but not yet run."""

import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import filterfalse
from operator import methodcaller
from typing import Any

import jax
from jax._src import dispatch

from otelprof._core.threads import call_within
from otelprof._hooks.jax import backend

_POLL_S = 0.0005
# Stopping waits twice in a row, for callbacks and for a window, but has only one deadline.
_STAY_GIVEN_UP_S = 0.5

_gave_up_at = -_STAY_GIVEN_UP_S


def unready(arrays: Iterable[Any]) -> list[Any]:
    # `is_ready` crashes the process on a deleted array. With no bytecode between the two
    # questions, no other thread can delete one in between.
    live = filterfalse(methodcaller("is_deleted"), arrays)
    return list(filterfalse(methodcaller("is_ready"), live))


def await_arrays(arrays: Iterable[Any], deadline: float) -> list[Any]:
    """Those that are still not ready at the monotonic `deadline`."""
    waiting = list(arrays)
    while (waiting := unready(waiting)) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    return waiting


def _await_effects(deadline: float) -> bool:
    """`jax.effects_barrier` has no time limit, and knows only its own thread's programs."""
    held = dispatch.runtime_tokens
    tokens = [*held.current_tokens.values(), *held.output_runtime_tokens.values()]

    def wait() -> None:
        for token in tokens:
            with suppress(Exception):  # A failed program is JAX's to report.
                token.block_until_ready()

    return not tokens or call_within(deadline - time.monotonic(), wait)


def await_dispatched(seconds: float) -> bool:
    """Whether every callback has run and every array is computed, within that time."""
    global _gave_up_at
    if not backend.started():
        return True
    now = time.monotonic()
    if now - _gave_up_at < _STAY_GIVEN_UP_S:
        return False
    done = not await_arrays(jax.live_arrays(), now + seconds) and _await_effects(now + seconds)
    if not done:
        _gave_up_at = time.monotonic()
    return done
