"""Reads a debug callback's arguments with NumPy alone, and never waits without a limit."""

import sys
import time
from typing import Any

import jax
import numpy as np

from otelprof._core import attributes as names
from otelprof._core.model import Attributes, Value
from otelprof._hooks.jax.pending import await_arrays, unready
from otelprof._record.values import attributes_of

MOST_NAMED = 64
_LONGEST_WAIT_S = 1.0
_CHUNK = 1 << 16
_FRAMES_TO_SEARCH = 8


def is_plain_array(leaf: object) -> bool:
    """A random key is an array too, but has no values to read."""
    return isinstance(leaf, jax.Array) and isinstance(leaf.dtype, np.dtype)


def _operands(count: int) -> Any:
    """The NumPy arrays that a compiled program handed to JAX, which JAX is still copying."""
    frame: Any = sys._getframe()
    for _ in range(_FRAMES_TO_SEARCH):
        if (frame := frame.f_back) is None:
            break
        if frame.f_code.co_name == "_callback" and frame.f_code.co_filename.endswith(
            "debugging.py"
        ):
            operands = frame.f_locals.get("flat_args", ())
            if len(operands) == count and all(isinstance(one, np.ndarray) for one in operands):
                return operands
    return None


def on_host(leaves: list[Any], wait: bool) -> list[Any]:
    """The leaves with NumPy arrays for JAX's, except those that are not ready.

    JAX copies a large argument on the threads that also run callbacks. When each of them is in a
    callback, waiting for that copy never ends.
    """
    arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    late = unready(filter(is_plain_array, arrays))
    host: dict[int, Any] = {}
    if late and (operands := _operands(len(arrays))):
        host = {
            id(array): raw
            for array, raw in zip(arrays, operands, strict=True)
            if is_plain_array(array)
        }
    else:
        deadline = time.monotonic() + (_LONGEST_WAIT_S if wait else 0)
        still_late = {id(one) for one in await_arrays(late, deadline)}
        for array in filter(is_plain_array, arrays):
            if id(array) not in still_late and not array.is_deleted():
                host[id(array)] = np.asarray(array)
    return [host.get(id(leaf), leaf) for leaf in leaves]


def _is_finite(array: Any) -> bool:
    if array.dtype.kind in "biu" or not jax.dtypes.issubdtype(array.dtype, np.inexact):
        return True
    flat = array.reshape(-1)
    return all(np.isfinite(flat[at : at + _CHUNK]).all() for at in range(0, flat.size, _CHUNK))


def _scalar(leaf: Any) -> Any:
    value = leaf.item() if isinstance(leaf, np.ndarray) and leaf.shape == () else leaf
    if isinstance(value, complex):
        return str(value)
    return value if isinstance(value, str | int | float) else None


def describe_values(titles: list[str], leaves: list[Any]) -> tuple[Attributes, bool]:
    """The attributes of leaves from `on_host`, and whether all are finite."""
    scalars: dict[str, object] = {}
    non_finite, unread = [], []
    for title, leaf in zip(titles, leaves, strict=True):
        if is_plain_array(leaf):
            unread.append(title)
        elif isinstance(leaf, np.ndarray) and not _is_finite(leaf):
            non_finite.append(title)
        if len(scalars) < MOST_NAMED and (value := _scalar(leaf)) is not None:
            scalars[names.DEBUG_VALUE.format(title)] = value
    lists: list[tuple[str, Value]] = [
        (name, tuple(found[:MOST_NAMED]))
        for name, found in ((names.DEBUG_NON_FINITE, non_finite), (names.DEBUG_UNREAD, unread))
        if found
    ]
    return (*lists, *attributes_of(scalars)), not non_finite
