"""One debug call in the user's source, and the event for each time that JAX runs it."""

import functools
import os
import sys
from types import FrameType
from typing import Any

import jax
import numpy as np

from otelprof._core import attributes as names
from otelprof._core.guard import guard, warn_once
from otelprof._core.imports import PACKAGE_HOME
from otelprof._core.model import Attributes
from otelprof._core.threads import get_ident
from otelprof._hooks.jax import backend
from otelprof._hooks.jax.debug_values import MOST_NAMED, describe_values, is_plain_array, on_host
from otelprof._hooks.jax.dispatches import place_callback
from otelprof._hooks.jax.pending import await_dispatched, unready
from otelprof._record.annotations import before_stop, record_event
from otelprof._record.current import current
from otelprof._record.steps import step_number
from otelprof._record.values import text

_LIBRARIES = (os.path.dirname(jax.__file__) + os.sep, os.path.join(PACKAGE_HOME, "otelprof", ""))


def calling_frame() -> FrameType:
    """The innermost frame that is neither JAX's nor ours."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame


def _title(path: tuple[Any, ...]) -> str:
    """`0`, `loss` or `grads.dense.bias`. The path's first key only tells args from kwargs."""
    keys = (
        next((getattr(key, name) for name in ("key", "idx", "name") if hasattr(key, name)), key)
        for key in path[1:]
    )
    return text(".".join(map(str, keys)), 200)


def _eager_arrays(leaves: list[Any]) -> list[Any]:
    arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    return [] if any(isinstance(array, jax.core.Tracer) for array in arrays) else arrays


def _device_of(arrays: list[Any]) -> str | None:
    """JAX moves arguments to the CPU, and only an eager call shows where they came from."""
    devices = (device for array in arrays for device in array.sharding.addressable_devices)
    return min(
        map(backend.device_name, devices), key=lambda name: (name == "cpu", name), default=None
    )


def _await_callbacks(seconds: float) -> None:
    if not await_dispatched(seconds):
        warn_once(
            "jax-pending",
            f"JAX's work was not done after {seconds:g} s, so debug events that are still to come "
            "are missing. Call jax.effects_barrier() first, or raise shutdown_timeout_s",
        )


@functools.cache
def _await_callbacks_at_stop() -> None:
    # For good: a compiled program outlives the profiler under which it was traced.
    before_stop(_await_callbacks)


class CallSite:
    """Made while JAX traces the call. It keeps no argument, since those may be tracers."""

    def __init__(self, event: str, arguments: object) -> None:
        self._event, self._thread = event, get_ident()
        self._source: Attributes = ()
        self._titles: list[str] = []
        self._device: str | None = None
        # An eager call, of arrays that are still being computed.
        self.runs_ahead = False
        with guard("reading a debug call"):
            _await_callbacks_at_stop()
            frame = calling_frame()
            self._source = (
                (names.CODE_FUNCTION, text(frame.f_code.co_name)),
                (names.CODE_FILE, text(frame.f_code.co_filename)),
                (names.CODE_LINE, frame.f_lineno),
            )
            found = jax.tree_util.tree_leaves_with_path(arguments)
            self._titles = [_title(path) for path, _ in found]
            arrays = _eager_arrays([leaf for _, leaf in found])
            self._device = _device_of(arrays)
            self.runs_ahead = bool(unready(filter(is_plain_array, arrays)))

    def record(self, message: str, arguments: object, step: object, wait: bool = True) -> None:
        if current.journal is None:
            return
        with guard("recording a debug event"):
            leaves = jax.tree_util.tree_leaves(arguments)
            steps = jax.tree_util.tree_leaves(step)
            read = on_host(leaves + steps, wait)
            # A pytree of the user's may flatten differently once JAX has rebuilt it.
            titles = self._titles
            if len(titles) != len(leaves):
                titles = [str(index) for index in range(len(leaves))]
            values, finite = describe_values(titles, read[: len(leaves)])
            self._device = self._device or backend.default_device_name()
            attributes: Attributes = (
                (names.DEBUG_MESSAGE, text(message)),
                (names.DEVICE, self._device),
                *self._source,
                *_describe_arrays(titles, leaves),
                *values,
            )
            number = _number_of(read[len(leaves) :])
            if number is None:
                # Outside `jit`, JAX calls back at once, on the thread that made the call.
                number, possible = place_callback(may_be_eager=get_ident() == self._thread)
                attributes += ((names.DEBUG_STEPS, possible),) if possible else ()
            record_event(self._event, attributes, number, None if finite else "non_finite")


def _describe_arrays(titles: list[str], leaves: list[Any]) -> Attributes:
    arrays = [
        (title, f"[{','.join(map(str, leaf.shape))}]", str(leaf.dtype))
        for title, leaf in zip(titles, leaves, strict=True)
        if isinstance(leaf, jax.Array | np.ndarray)
    ]
    columns = zip(*arrays[:MOST_NAMED], strict=True)
    keys = (names.DEBUG_ARGUMENTS, names.INPUT_SHAPES, names.INPUT_DTYPES)
    return tuple(zip(keys, columns, strict=False))


def _number_of(given: list[Any]) -> int | None:
    if not given:
        return None
    # Under `shard_map`, each shard may hold the number in an array of one.
    single = len(given) == 1 and isinstance(given[0], np.ndarray) and given[0].size == 1
    return step_number(given[0].item() if single else given)
