"""Keeps our calls out of torch.compile's graphs, without importing torch."""

import sys
from collections.abc import Callable
from typing import Any


def compiling() -> bool:
    """The compiler reads this as a constant, so the code that it guards stays out of the graph."""
    if "torch._dynamo" not in sys.modules:
        return False
    return sys.modules["torch.compiler"].is_dynamo_compiling()  # type: ignore[no-any-return]


def quickest_compiling() -> Callable[[], bool]:
    """For the hot path: torch's own function where that is loaded, which saves a call."""
    return getattr(sys.modules.get("torch.compiler"), "is_dynamo_compiling", compiling)


def _needs_one_graph() -> bool:
    try:
        translator = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator
        return bool(translator.current_tx().one_graph)
    except (AttributeError, KeyError):
        return True


# What `torch.compiler.assume_constant_result` does: the compiler calls it instead of tracing it.
_needs_one_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]


def outside_graph(function: Callable[..., None], *args: Any) -> None:
    """From compiled code, call a function between two graphs, or not at all under `fullgraph`."""
    if not _needs_one_graph():
        sys.modules["torch"].compiler.disable(function)(*args)
