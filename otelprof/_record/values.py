"""Turns the user's objects into attributes, reading only a tensor's metadata."""

import dataclasses
import enum
import itertools
import pathlib
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from otelprof._core import attributes as names
from otelprof._core.guard import ignoring, pass_on_if_signalled
from otelprof._core.model import Attributes, Scalar, Value
from otelprof._core.secrets import mask_passwords

MAX_TEXT_CHARS = 2048
_MAX_ATTRIBUTES = 128
_MAX_ITEMS = 128
_MAX_VISITS = 1024
_MAX_DEPTH = 16
_MAX_TOTAL_CHARS = 64 << 10
_INT64 = range(-(1 << 63), 1 << 63)
_SAFE_TO_PRINT = (enum.Enum, pathlib.PurePath, uuid.UUID, BaseException)
_PRINTABLE_MODULES = ("datetime", "decimal", "fractions")


def text(value: object, limit: int = MAX_TEXT_CHARS) -> str:
    """Bounded text that encodes as UTF-8."""
    string = value if type(value) is str else str(_scalar(value))
    string = string[:limit]
    return string if string.isascii() else string.encode(errors="replace").decode()


def whole_number(value: Any) -> int | None:
    """0 or more, and at hand. A tensor is not: reading it would wait for its device."""
    if isinstance(value, int | float) or type(value).__module__ == "numpy":
        with ignoring(TypeError, ValueError, OverflowError):
            if 0 <= (number := int(value)) < 1 << 63 and number == value:
                return number
    return None


def _is_tensor(value: object) -> bool:
    kind = type(value)
    return hasattr(kind, "shape") and hasattr(kind, "dtype")


def _scalar(value: Any) -> Scalar:
    kind = type(value)
    if kind is bool:
        return bool(value)
    if isinstance(value, _SAFE_TO_PRINT):
        return text(mask_passwords(str(value)[: 2 * MAX_TEXT_CHARS]))
    if isinstance(value, str):
        return text(str.__str__(value)[:MAX_TEXT_CHARS] + "")
    if isinstance(value, int):
        fits = int(value) in _INT64
        return int(value) if fits else str(value) if value.bit_length() < 4096 else "<int>"
    if isinstance(value, float):
        return float(value)
    if isinstance(value, bytes):
        return value[:MAX_TEXT_CHARS].decode(errors="replace")
    if kind.__module__ == "numpy" and getattr(value, "shape", None) == ():
        item = value.item()
        return str(value) if type(item) is kind else _scalar(item)
    if _is_tensor(value):
        return f"{_dtype_of(value)}{shape_of(value)}"
    # Printing any other object could print a tensor inside it, which waits for the device.
    harmless = value is None or kind.__module__ in _PRINTABLE_MODULES
    if harmless or (kind.__module__ == "torch" and kind.__name__ in ("dtype", "device")):
        return str(value)
    return f"<{kind.__qualname__}>"


def _value(value: object) -> Value:
    if not isinstance(value, list | tuple | set | frozenset | range):
        return _scalar(value)
    items = tuple(_scalar(item) for item in itertools.islice(value, _MAX_ITEMS))
    kinds = {type(item) for item in items}
    if kinds == {int, float}:
        return tuple(float(item) for item in items)
    # Backends cannot search an array of mixed types.
    return items if len(kinds) <= 1 else tuple(str(item) for item in items)


def _flatten(given: Mapping[Any, object], prefix: str, depth: int) -> Iterator[tuple[str, Value]]:
    for key, value in list(itertools.islice(given.items(), _MAX_ATTRIBUTES)):
        name = prefix + text(key, 256)
        if isinstance(value, Mapping) and depth < 3:
            yield from _flatten(value, f"{name}.", depth + 1)
        elif value is not None and name:
            try:
                plain = _value(value)
            except Exception as error:
                pass_on_if_signalled(error)
                plain = f"<{type(value).__qualname__}>"
            yield name, plain


def attributes_of(given: Mapping[Any, object]) -> Attributes:
    kept, room = [], _MAX_TOTAL_CHARS
    for name, value in itertools.islice(_flatten(given, "", 0), _MAX_ATTRIBUTES):
        items = value if isinstance(value, tuple) else (value,)
        room -= sum(len(item) for item in items if isinstance(item, str))
        kept.append((name, value if room >= 0 else "<too large>"))
    return tuple(kept)


def shape_of(tensor: Any) -> str:
    try:
        return f"[{','.join(map(str, tensor.shape))}]"
    except Exception as error:  # A nested tensor has no one shape.
        pass_on_if_signalled(error)
        return "[?]"


def _dtype_of(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def device_of(tensor: Any) -> str | None:
    """`cpu`, `cuda:0` or `tpu:1`, for a torch, JAX or NumPy array."""
    try:
        if not hasattr(type(tensor), "sharding"):
            return str(getattr(tensor, "device", "cpu"))
        device = min(tensor.sharding.device_set, key=lambda device: device.id)
        if device.platform == "cpu":
            return "cpu"
        return f"{'cuda' if device.platform == 'gpu' else device.platform}:{device.id}"
    except Exception as error:  # A tracer or a deleted array is on no device.
        pass_on_if_signalled(error)
        return None


def leaves_of(inputs: object, mappings: tuple[type, ...] = (Mapping,)) -> Iterator[object]:
    """The leaves of nested tuples, lists, `mappings` and dataclasses, within bounds."""
    stack: list[Iterator[object]] = [iter((inputs,))]
    done = object()
    for _ in range(_MAX_VISITS):
        if not stack:
            return
        item = next(stack[-1], done)
        if item is done:
            stack.pop()
        elif isinstance(item, (list, tuple, mappings)) or dataclasses.is_dataclass(type(item)):
            if len(stack) < _MAX_DEPTH:
                stack.append(_children_of(item))
        else:
            yield item


def _children_of(container: Any) -> Iterator[object]:
    if isinstance(container, Mapping):
        return iter(list(itertools.islice(container.values(), _MAX_VISITS)))
    if isinstance(container, list | tuple):
        return iter(container)
    return (getattr(container, field.name, None) for field in dataclasses.fields(container))


def describe_inputs(inputs: object) -> Attributes:
    """Shapes and dtypes of the tensors in `inputs`, and their device, an accelerator if any."""
    tensors = list(itertools.islice(filter(_is_tensor, leaves_of(inputs)), _MAX_ITEMS))
    if not tensors:
        return ()
    described: Attributes = (
        (names.INPUT_SHAPES, tuple(map(shape_of, tensors))),
        (names.INPUT_DTYPES, tuple(map(_dtype_of, tensors))),
    )
    device = next((found for found in map(device_of, tensors) if found not in (None, "cpu")), None)
    return (*described, (names.DEVICE, device or "cpu"))


def describe_batch(shapes: Iterable[tuple[int, ...]], elements: int, samples: int) -> Attributes:
    """A step's attributes for its batch. Zero `samples` means that they are not known."""
    described: Attributes = (
        (names.BATCH_SHAPES, tuple(f"[{','.join(map(str, shape))}]" for shape in shapes)),
        (names.BATCH_ELEMENTS, elements),
    )
    return (*described, (names.SAMPLES, samples)) if samples else described
