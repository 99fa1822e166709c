"""Asks running jobs for a window, through their spools."""

import contextlib
import math
import os
import time
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from otelprof._core.errors import InputError
from otelprof._core.identity import Identity
from otelprof._spool import folder, locks
from otelprof._spool.documents import (
    Capture,
    Status,
    read_manifest,
    read_status,
    spools_in,
    write_document,
)

DEFAULT_STEPS = 2
# A job looks for a request twice a second, and its status can be a second old.
_LEAD_S = 2.0
# A slow step is also judged a second after its end.
_LEAD_AFTER_SLOW_S = 3.0
_LEAST_STEP_S = 1e-4
_CAPTURED = "captured"
_CAPTURE_LOCK = "capture.lock"


class LiveRank(Struct):
    spool: Path
    identity: Identity
    status: Status

    @property
    def run(self) -> tuple[str, int, str]:
        return _run_of(self.identity)


def _run_of(identity: Identity) -> tuple[str, int, str]:
    return identity.run_id, identity.attempt, identity.launch


def live_ranks(root: Path) -> list[LiveRank]:
    ranks = []
    for spool in spools_in(root):
        with contextlib.suppress(InputError, OSError):
            manifest, status = read_manifest(spool), read_status(spool)
            if locks.is_held(spool / folder.JOB_LOCK) and not status.done:
                ranks.append(LiveRank(spool, status.identity or manifest.identity, status))
    return ranks


def next_free_step(ranks: Iterable[LiveRank]) -> int | None:
    """The first step that every rank can still prepare for. `None` if no step is known."""
    steps = []
    for status in (rank.status for rank in ranks):
        if status.step is not None:
            # A step that has stood for longer is slow or stuck, and none has followed it.
            age_s = min(max(time.time() - status.step_seen_at, 0), _LEAD_S)
            ahead = (age_s + _LEAD_S) / max(status.step_s, _LEAST_STEP_S) if status.step_s else 0
            steps.append(status.step + math.ceil(ahead) + 2)
    return max(steps, default=None)


def request_capture(spool: Path, capture: Capture) -> None:
    write_document(spool / folder.CAPTURE_REQUEST, capture)


def capture_after_slow(
    spool: Path, identity: Identity, slow_step: int, step_s: float, cooldown_s: float
) -> None:
    """Ask all of the run's ranks in this folder, unless another's shipper has just done so."""
    if _cooling_down(spool, cooldown_s):
        return
    ranks = [rank.spool for rank in live_ranks(spool.parent) if rank.run == _run_of(identity)]
    lock = locks.acquire(min(ranks, default=spool) / _CAPTURE_LOCK)
    if lock is None:
        return
    try:
        if not _cooling_down(spool, cooldown_s):
            # Rounded, so that other machines, whose pace differs a little, choose alike.
            lead = math.ceil(_LEAD_AFTER_SLOW_S / max(step_s, _LEAST_STEP_S)) + 2
            block = 1 << (lead - 1).bit_length()
            capture = Capture(at_step=(slow_step // block + 2) * block, steps=DEFAULT_STEPS)
            for other in {spool, *ranks}:
                folder.write_file(other / _CAPTURED, b"")
                request_capture(other, capture)
    finally:
        lock.release()


def _cooling_down(spool: Path, cooldown_s: float) -> bool:
    try:
        # The window itself is some seconds away, and must not be moved by the next slow step.
        quiet_s = max(cooldown_s, 4 * _LEAD_AFTER_SLOW_S)
        return abs(time.time() - os.lstat(spool / _CAPTURED).st_mtime) < quiet_s
    except FileNotFoundError:
        return False
