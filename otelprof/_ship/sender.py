"""The thread that empties outboxes, so that reading a journal never waits for delivery."""

import threading
import time
from contextlib import closing

from otelprof._core.destination import Destination
from otelprof._core.guard import warn, warn_once
from otelprof._core.limits import unset_bad_limits
from otelprof._otlp.delivery import Delivery
from otelprof._spool.outbox import Outbox

_SILENT_AFTER_S = 2.0


class Sender:
    def __init__(self, destination: Destination) -> None:
        unset_bad_limits()  # Before any thread of a shipper loads the SDK, for spans or metrics.
        self._destination = destination
        self.outboxes: list[Outbox] = []
        self._asked_at: float | None = None
        self._wake, self._closing = threading.Event(), threading.Event()
        self.delivery = Delivery(
            destination,
            warn,
            stop=self._closing,
            on_outage=lambda problem: warn(f"spans wait in the spool: {problem}"),
        )
        self._thread = threading.Thread(target=self._run, name="otelprof-send", daemon=True)
        self._thread.start()

    @property
    def problem(self) -> str | None:
        asked_at, failure = self._asked_at, self.delivery.failure
        if failure is None and asked_at and time.monotonic() - asked_at > _SILENT_AFTER_S:
            otlp = self._destination.exporter == "otlp"
            return f"{self._destination.endpoint if otlp else 'the exporter'} has not answered"
        return failure

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def wake(self) -> None:
        self._wake.set()

    def close(self, timeout_s: float) -> None:
        """Waits for the request in flight, and for an SDK exporter to flush."""
        self._closing.set()
        self._wake.set()
        self._thread.join(timeout_s)

    def _run(self) -> None:
        # Opened now, so that a job that ends soon does not wait for the libraries to load.
        with closing(self.delivery.exporter):
            while not self._closing.is_set():
                self._wake.clear()
                # One request each in turn, so that no rank's window holds up another's hang.
                if not sum(map(self._send_one, list(self.outboxes))):
                    self._wake.wait()

    def _send_one(self, outbox: Outbox) -> bool:
        if self._closing.is_set() or (request := outbox.take()) is None:
            return False
        self._asked_at = time.monotonic()
        result = self.delivery.send(request)
        self._asked_at = None
        outbox.settle(result)
        if result.rejected and result.problem:
            warn_once("refused", result.problem)
        return True
