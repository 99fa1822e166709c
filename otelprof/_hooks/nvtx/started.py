"""NVTX's start and end: ranges with an id, which any thread may end."""

import itertools
from collections.abc import Hashable

from otelprof._core.model import Attributes
from otelprof._hooks.nvtx.stacks import complain
from otelprof._record.annotations import FreeRange
from otelprof._record.current import current

MAX_STARTED = 4096

# Far above the ids that a tool counts out.
_own_ids = itertools.count(1 << 48)
_started: dict[Hashable, FreeRange] = {}


def start(message: str, tool_id: int, attributes: Attributes = (), scope: Hashable = None) -> int:
    """Returns the tool's id, so that the tool can always be told of the end.

    With no tool attached NVTX gives every range the id 0 and ignores ends, so we choose one.
    """
    range_id = tool_id or next(_own_ids)
    if current.journal is not None:
        if len(_started) < MAX_STARTED:
            _started[scope, range_id] = FreeRange(message, attributes)
        else:
            complain(
                f"{MAX_STARTED} NVTX ranges were started and not ended, so no more are recorded "
                "until some end"
            )
    return range_id


def end(range_id: object, scope: Hashable = None) -> None:
    """An id that is not open is ignored: its range may be older than the profiler."""
    if isinstance(range_id, int) and (opened := _started.pop((scope, range_id), None)):
        opened.end()


def forget_all() -> None:
    _started.clear()
