"""The running asyncio task, found without importing asyncio.

That import loads `ssl`, which a job that uses gevent must patch first.
"""

import sys
from collections.abc import Callable
from typing import Any


def running_loop() -> Any:
    ask = getattr(sys.modules.get("asyncio"), "_get_running_loop", None)
    return ask and ask()


def quickest_running_loop() -> Callable[[], Any]:
    """For the hot path: asyncio's own function where that is loaded, which saves a call."""
    return getattr(sys.modules.get("asyncio"), "_get_running_loop", running_loop)


def running_task() -> Any:
    loop = running_loop()
    return None if loop is None else sys.modules["asyncio"].current_task(loop)
