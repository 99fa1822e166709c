"""What a job that records nothing is doing, for the shipper to tell a hang from a pause."""

import itertools
import linecache
import re
import sys
import threading
import traceback

from otelprof._core.guard import ignoring
from otelprof._core.threads import get_ident, new_lock
from otelprof._record.values import text
from otelprof._spool.records import Stacks

_STACK_FRAMES = 12
# A host runs ahead of its device, so a device that hangs stops it wherever it next needs a value.
_NEEDS_A_VALUE = r"\b(item|cpu|tolist|numpy|_?\w*synchronize|block_until_ready|device_get)\("
_WAITING_MODULES = ("torch._tensor", "torch.cuda", "jax._src.array", "jax._src.api")
_LOOKS, _BETWEEN_LOOKS_S = 4, 0.05


def python_stacks(stepping_thread: int, has_device: bool) -> Stacks:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = sys._current_frames()
    del frames[get_ident()]
    stacks = []
    # Innermost and most relevant first, because backends cut long values.
    for ident in sorted(frames, key=lambda ident: ident != stepping_thread):
        stacks.append(f"Thread {names.get(ident, ident)} (most recent call first):")
        for frame, line in itertools.islice(traceback.walk_stack(frames[ident]), _STACK_FRAMES):
            stacks.append(
                f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}'
            )
    return Stacks(text("\n".join(stacks), 64 << 10), has_device and _awaits_device(stepping_thread))


def _awaits_device(thread: int) -> bool:
    """It stands still at a call that needs a result. Asking the device could hang too."""
    never, places = new_lock(), set()
    never.acquire()
    for _ in range(_LOOKS):
        never.acquire(timeout=_BETWEEN_LOOKS_S)
        if (frame := sys._current_frames().get(thread)) is None:
            return False
        places.add((id(frame), frame.f_lasti))
    assert frame is not None
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)[:1000]
    in_framework = str(frame.f_globals.get("__name__")).startswith(_WAITING_MODULES)
    return len(places) == 1 and (in_framework or bool(re.search(_NEEDS_A_VALUE, line)))


def written_bytes() -> int:
    """All that this process has written. Zero where it is not known."""
    with ignoring(OSError, IndexError, ValueError), open("/proc/self/io", "rb") as file:
        return int(file.read().partition(b"wchar:")[2].split()[0])
    return 0
