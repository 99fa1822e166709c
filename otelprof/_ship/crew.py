"""Keeps followers, their sender and their metrics going. A job's shipper has one follower."""

import time
from collections.abc import Callable
from pathlib import Path

from otelprof._core.destination import resolve_destination
from otelprof._core.settings import Settings
from otelprof._metrics.export import MetricsHub
from otelprof._ship.follower import Follower, claim
from otelprof._ship.sender import Sender

POLL_S = 0.1
_REPORT_EVERY_S = 1.0
# A job that is leaving waits for the status, and quotes it.
_REPORT_AT_END_EVERY_S = 0.1
_RETRY_METRICS_S = 0.5


class _Post:
    def __init__(self, follower: Follower) -> None:
        self.follower = follower
        self.reported_at = 0.0
        # When the last metrics were first and most recently asked for.
        self.finishing_at: float | None = None
        self.metrics_asked_at = 0.0
        self.done = False


class Crew:
    """A job is told that all its spans are delivered only once `may_finish` returns True."""

    def __init__(self, settings: Settings, may_finish: Callable[[], bool] = lambda: True) -> None:
        destination = resolve_destination(settings)
        self._exemplars = destination.exporter != "none"
        self._hub = MetricsHub(resolve_destination(settings, "metrics"))
        self._may_finish = may_finish
        self._posts: dict[Path, _Post] = {}
        self.sender = Sender(destination)

    def __contains__(self, spool: Path) -> bool:
        return spool in self._posts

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

    def held_up(self, spool: Path, patience_s: float) -> str | None:
        """Why an ended job's spool has to stay, although no span waits for its turn."""
        post = self._posts[spool]
        follower = post.follower
        if follower.job_alive or post.finishing_at is None or post.done:
            return None
        if follower.measurements.unsent:
            if time.monotonic() - post.finishing_at < patience_s:
                return None
            return f"its last metrics are unsent: {follower.measurements.problem or 'no answer'}"
        if kept := follower.outbox.kept_spans:
            return f"{kept:,} spans were rejected: {follower.outbox.ledger.refusal}"
        return None

    def dismiss(self, spool: Path, remove: bool = False) -> None:
        follower = self._posts.pop(spool).follower
        self.sender.outboxes.remove(follower.outbox)
        follower.release(remove)

    def close(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        self.sender.close(timeout_s)
        # Before the locks go, so that the next shipper knows what was exported.
        for post in self._posts.values():
            if not post.done:
                post.follower.export_last_metrics()
        self._hub.close(deadline - time.monotonic())
        for spool, post in list(self._posts.items()):
            post.follower.report(self.sender.problem, post.done)
            self.dismiss(spool)

    def _finish(self, post: _Post, now: float) -> None:
        follower, measurements = post.follower, post.follower.measurements
        retry = measurements.problem and now - post.metrics_asked_at > _RETRY_METRICS_S
        if retry or post.finishing_at is None:
            post.finishing_at, post.metrics_asked_at = post.finishing_at or now, now
            follower.export_last_metrics()
        if not (measurements.unsent or follower.outbox.kept_spans) and self._may_finish():
            post.done = True
            follower.report(None, done=True)
