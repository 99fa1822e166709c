"""The loop that every sender shares: it delivers requests, waits out failures and counts spans."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import cached_property

from otelprof._core.destination import Destination
from otelprof._core.request import ExportResult, Request
from otelprof._otlp.exporter import Exporter, open_exporter
from otelprof._otlp.transports.outcome import Transport
from otelprof._spool.counts import SpanCounts

_MAX_WARNINGS = 5
_MAX_REASONS = 100


class Delivery:
    """Gives up for good after `timeout_s` of nothing but failure, or once `stop` is set.

    `say` gets the receiver's warnings. It also hears of the first outage, unless `on_outage` is
    given. That is called with the problem when any outage begins, and `say` hears of its end.
    """

    def __init__(
        self,
        target: Destination | Transport,
        say: Callable[[str], None],
        timeout_s: float = math.inf,
        stop: threading.Event | None = None,
        on_outage: Callable[[str], None] | None = None,
    ) -> None:
        self._target, self._say, self._timeout_s = target, say, timeout_s
        self._stop, self._on_outage = stop or threading.Event(), on_outage
        self._said: set[str] = set()
        self._deadline, self._had_outage = math.inf, False
        # The caller enters what it recorded, so that the spans that are left count as spooled.
        self.counts = SpanCounts()
        # How many spans the receiver rejected for each reason.
        self.refusals: Counter[str] = Counter()
        # Why the latest attempt failed, and why our credentials or path were last refused.
        # Both stand until a request gets through.
        self.failure: str | None = None
        self.denial: str | None = None
        self.gave_up = False
        self.progressed_at = time.monotonic()

    @cached_property
    def exporter(self) -> Exporter:
        """Opened on first use, because a transport's libraries are slow to load."""
        target = self._target
        return open_exporter(target) if isinstance(target, Destination) else Exporter(target)

    def send(self, request: Request) -> ExportResult:
        if self.gave_up:
            return ExportResult(0, 0, request, self.failure)
        result = self.exporter.deliver(request, self.keep_trying)
        self.counts.sent += result.sent
        self.counts.rejected += result.rejected
        if result.unsent:
            return result
        self.progressed()
        problem = result.problem or "no reason was given"
        if result.rejected:
            known = problem in self.refusals or len(self.refusals) < _MAX_REASONS
            self.refusals[problem if known else "other reasons"] += result.rejected
        elif result.problem and problem not in self._said and len(self._said) < _MAX_WARNINGS:
            self._say(problem)
            self._said.add(problem)
        return result

    def keep_trying(self, problem: str, delay_s: float) -> bool:
        """The retry policy. Waits for `delay_s`, and returns False if it is time to give up."""
        now, began = time.monotonic(), self.failure is None
        self.failure, self._deadline = problem, min(self._deadline, now + self._timeout_s)
        if self.exporter.denied:
            self.denial = problem
        if now + delay_s > self._deadline:
            self.gave_up = True
        elif began and self._on_outage:
            self._on_outage(problem)
        elif not self._had_outage:
            self._say(f"{problem}; trying for up to {self._timeout_s:g} s")
        self._had_outage = True
        self.gave_up = self.gave_up or self._stop.wait(delay_s)
        return not self.gave_up

    def progressed(self) -> None:
        if self.failure and self._on_outage:
            self._say("delivery works again")
        self.failure = self.denial = None
        self._deadline, self.progressed_at = math.inf, time.monotonic()

    def close(self) -> None:
        if "exporter" in vars(self) or not isinstance(self._target, Destination):
            self.exporter.close()
