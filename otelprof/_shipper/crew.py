"""Keeps followers, their sender and their metrics going. A job's shipper has one follower."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

from otelprof._destination import resolve_destination
from otelprof._settings import Settings
from otelprof._ship.metrics import MetricsHub
from otelprof._shipper.follower import Follower, claim
from otelprof._shipper.sender import Sender

POLL_S = 0.1
_REPORT_EVERY_S = 1.0
# A job that is leaving waits for the status, and quotes it.
_REPORT_AT_END_EVERY_S = 0.1
_LAST_METRICS_S = 2.0


class _Post:
    def __init__(self, follower: Follower) -> None:
        self.follower = follower
        self.reported_at = 0.0
        self.metrics_closed: threading.Event | None = None
        self.metrics_deadline: float | None = None
        self.done = False


class Crew:
    """`before_done` runs before a job is told that all its spans are delivered."""

    def __init__(self, settings: Settings, before_done: Callable[[], None] = lambda: None) -> None:
        destination = resolve_destination(settings)
        self._exemplars = destination.exporter != "none"
        self._hub = MetricsHub(resolve_destination(settings, "metrics"))
        self._before_done = before_done
        self._posts: dict[Path, _Post] = {}
        self.sender = Sender(destination)

    @property
    def followers(self) -> dict[Path, Follower]:
        return {spool: post.follower for spool, post in self._posts.items()}

    def adopt(self, spool: Path) -> Follower | None:
        """`None` if another shipper has it. Raises `InputError` or `OSError`."""
        follower = claim(spool, self._hub, self._exemplars)
        if follower is not None:
            self._posts[spool] = _Post(follower)
            self.sender.outboxes.append(follower.outbox)
        return follower

    def tend(self, spool: Path) -> bool:
        """Returns whether there is more to do at once. A spool that is finished is removed."""
        post = self._posts[spool]
        follower, now = post.follower, time.monotonic()
        busy = follower.poll()
        if follower.gone or (post.done and not follower.job_alive):
            self.dismiss(spool, remove=True)
            return False
        if len(follower.outbox):
            self.sender.wake()
        elif follower.exhausted and not post.done:
            self._finish(post, now)
        every_s = _REPORT_AT_END_EVERY_S if follower.exhausted else _REPORT_EVERY_S
        if now - post.reported_at >= every_s:
            post.reported_at = now
            follower.report(self.sender.problem, post.done)
        return busy

    def dismiss(self, spool: Path, remove: bool = False) -> None:
        follower = self._posts.pop(spool).follower
        self.sender.outboxes.remove(follower.outbox)
        follower.release(remove)

    def close(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        self.sender.close(timeout_s)
        for spool, post in list(self._posts.items()):
            post.follower.report(self.sender.problem, post.done)
            self.dismiss(spool)
        self._hub.close(deadline - time.monotonic())

    def _finish(self, post: _Post, now: float) -> None:
        follower = post.follower
        if post.metrics_deadline is None:
            follower.report(None)
            post.metrics_closed = follower.measurements.close()
            post.metrics_deadline = now + _LAST_METRICS_S
        closed = post.metrics_closed
        if closed is None or closed.wait(POLL_S / 5) or now > post.metrics_deadline:
            self._before_done()
            post.done = True
            follower.report(None, done=True)
