"""What Kineto's shapes and C++ type names say about an op's tensors."""

from math import prod
from typing import Any, TypeGuard

from msgspec import Raw

from otelprof._read.fields import json_text
from otelprof._read.names import clean_text
from otelprof._read.trace_events.stream import value_of

# torch's name, the size of an element, and Kineto's other spellings in lower case.
_DTYPES = {
    "float32": (4, "float"),
    "float64": (8, "double"),
    "float16": (2, "half"),
    "bfloat16": (2,),
    "int64": (8, "long", "long int", "long long", "long long int", "__int64"),
    "int32": (4, "int"),
    "int16": (2, "short", "short int"),
    "int8": (1, "char", "signed char"),
    "uint64": (8, "long unsigned int", "unsigned long", "unsigned long long"),
    "uint32": (4, "unsigned int"),
    "uint16": (2, "short unsigned int", "unsigned short"),
    "uint8": (1, "byte", "unsigned char"),
    "bool": (1,),
    "complex32": (4, "complexhalf", "complex<half>"),
    "complex64": (8, "complexfloat", "complex<float>"),
    "complex128": (16, "complexdouble", "complex<double>"),
}
_NAMES = {str(other): name for name, (_, *others) in _DTYPES.items() for other in others}
_NOT_TENSORS = {"scalar", "scalarlist", "tensorlist", "genericlist", "nullptr (uninitialized)"}


def dtype_name(written: Any) -> str:
    """torch's name for a type, or "" for what is not a tensor."""
    if not isinstance(written, str):
        return ""
    name = written.lower().replace("c10::", "").removeprefix("struct ").removeprefix("torch.")
    return "" if name in _NOT_TENSORS else clean_text(_NAMES.get(name, name))


def element_bytes(dtype: str) -> int | None:
    if dtype.startswith(("float8", "float4", "qint8", "quint8")):
        return 1
    return int(str(_DTYPES[dtype][0])) if dtype in _DTYPES else None


def shape_texts(shapes: list[Any]) -> tuple[str, ...]:
    return tuple(map(json_text, shapes))


def is_shape(shape: Any) -> TypeGuard[list[int]]:
    return (
        isinstance(shape, list)
        and len(shape) <= 64
        and all(type(size) is int and 0 <= size < 2**63 for size in shape)
    )


def is_contiguous(shape: Any, strides: Any) -> bool:
    """Whether strides say nothing that the shape does not. Both may be lists of them."""
    if not (isinstance(shape, list) and isinstance(strides, list) and len(shape) == len(strides)):
        return False
    if not is_shape(shape):
        return all(
            is_shape(one) and is_contiguous(one, steps)
            for one, steps in zip(shape, strides, strict=True)
        )
    expected = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1 and stride != expected:
            return False
        expected *= size or 1
    return True


def flops(name: str, shapes: list[Any], concrete: Raw | None) -> int:
    """torch's own estimate, which its exported file leaves out. Zero where it has no formula."""
    count = 0
    if name in ("aten::add", "aten::mul") and shapes and is_shape(shapes[0]):
        count = prod(shapes[0])
    elif name in ("aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm"):
        pair = shapes[1:3] if "add" in name else shapes[:2]
        if len(pair) == 2 and all(is_shape(shape) and len(shape) > 1 for shape in pair):
            count = 2 * prod(pair[0]) * pair[1][-1]
    elif name == "aten::conv2d" and concrete and isinstance(values := value_of(concrete), list):
        count = _conv2d_flops(shapes, values)
    return count if 0 < count < 2**63 else 0


def _conv2d_flops(shapes: list[Any], concrete: list[Any]) -> int:
    try:
        (batch, inputs, *sizes), (outputs, _, *kernel) = filter(is_shape, shapes[:2])
        strides, pads, dilations = (
            [int(number) for number in str(text).strip("[]").split(",")] for text in concrete[3:6]
        )
        if not len(sizes) == len(kernel) == 2:
            return 0
        positions = prod(
            (sizes[axis] + 2 * pads[axis] - dilations[axis] * (kernel[axis] - 1) - 1)
            // strides[axis]
            + 1
            for axis in (0, -1)
        )
        products: int = batch * positions * prod(kernel) * inputs * outputs
        return 2 * products // int(str(concrete[6]))
    except (ValueError, IndexError, ZeroDivisionError):  # `padding="same"` is not recorded
        return 0
