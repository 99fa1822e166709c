"""Follows one spool: from its journal and windows to its outbox, resumably."""

import contextlib
import os
import time
from pathlib import Path

from otelprof._analyse.summary import StepSummary
from otelprof._journal.assembler import Assembler, last_step
from otelprof._journal.lots import Lots
from otelprof._journal.reader import JournalReader
from otelprof._journal.state import Period
from otelprof._ship.metrics import MetricsHub
from otelprof._shipper.checkpoint import load_checkpoint, save_checkpoint
from otelprof._shipper.measuring import Measurements
from otelprof._shipper.outbox import Outbox
from otelprof._shipper.packing import Packer
from otelprof._shipper.stalls import StallWatch
from otelprof._shipper.windows import return_memory
from otelprof._spool import folder, locks
from otelprof._spool.books import Books
from otelprof._spool.capture import capture_after_slow
from otelprof._spool.documents import Manifest, Status, read_manifest, write_document
from otelprof._spool.records import Memory

_CHECKPOINT_EVERY_S = 5.0


def claim(spool: Path, hub: MetricsHub | None = None, exemplars: bool = True) -> "Follower | None":
    """`None` if another shipper has the spool. Raises `InputError` or `OSError`."""
    read_manifest(spool)
    lock = locks.acquire(spool / folder.SHIPPER_LOCK)
    if lock is None:
        return None
    try:
        # Read again, because the last shipper may have finished and removed it meanwhile.
        return Follower(spool, read_manifest(spool), lock, hub, exemplars)
    except BaseException:
        lock.release()
        raise


class Follower:
    def __init__(
        self,
        spool: Path,
        manifest: Manifest,
        lock: locks.Lock,
        hub: MetricsHub | None,
        exemplars: bool,
    ) -> None:
        self.spool, self._policy, self._lock = spool, manifest.policy, lock
        folder.remove_drafts(spool)
        self._checkpoint, trusted = load_checkpoint(spool, manifest)
        checkpoint, state = self._checkpoint, self._checkpoint.state
        self._state = state
        self.outbox = Outbox(spool, manifest.nonce, checkpoint.next_request if trusted else None)
        self.measurements = Measurements(hub, manifest, state, exemplars)
        self._reader = JournalReader(spool, checkpoint.position)
        self._assembler = Assembler(state, manifest.policy.max_events_per_step, self)
        self._lots = Lots(state, manifest.policy.slow_step_ratio, self._on_step)
        self._packer = Packer(spool, manifest, checkpoint, self.outbox, self.measurements.window)
        self._stalls = StallWatch(spool, state, self._assembler, manifest.policy.stall_timeout_s)
        self._has_job_lock = os.path.lexists(spool / folder.JOB_LOCK)
        self._committed_segment = checkpoint.position.segment
        self._committed_steps = state.steps_ended
        self._committed_at = self._heard_at = time.monotonic()
        self._seen_alive = False
        self._written: Status | None = None
        self._step: tuple[int | None, float] = (None, 0.0)
        self.job_alive = True
        self.job_died = False
        # Everything that the job recorded is in the outbox, or has left it.
        self.exhausted = False

    @property
    def gone(self) -> bool:
        """The spool was deleted. Whatever is at its path now is not ours."""
        job_lock_gone = self._has_job_lock and not os.path.lexists(self.spool / folder.JOB_LOCK)
        return job_lock_gone or self._lock.orphaned

    @property
    def books(self) -> Books:
        checkpoint, outbox = self._checkpoint, self.outbox
        with outbox.lock:
            sent, rejected, waiting = outbox.ledger.sent, outbox.ledger.rejected, outbox.spans
        # What is neither settled nor in a file is lost, however that came about.
        missing = checkpoint.recorded - checkpoint.folded - sent - rejected - waiting
        if missing > checkpoint.dropped:
            checkpoint.dropped = missing
            checkpoint.explain("requests were deleted from the spool, or damaged")
        checkpoint.recorded += checkpoint.dropped - missing
        return Books(
            recorded=checkpoint.recorded,
            sent=sent,
            folded=checkpoint.folded,
            rejected=rejected,
            dropped=checkpoint.dropped,
        )

    def poll(self, final: bool = False) -> bool:
        """Do a bounded piece of work, and return whether more is waiting.

        With `final`, the journal is taken to end where it stands, although its job may go on.
        """
        self.job_alive = locks.is_held(self.spool / folder.JOB_LOCK)
        if self.exhausted or self.gone:
            return False
        state = self._state
        records = [] if state.stopped else self._reader.read(job_ended=not self.job_alive)
        if records:
            before_ns = state.last_ns
            self._assembler.feed(records)
            if state.last_ns != before_ns:
                self._heard_at = time.monotonic()
        elif not state.stopped and (final or not self.job_alive):
            self._end_journal(died=not final and not self._reader.blocked)
        self._seen_alive = self.job_alive and (self._seen_alive or not records)

        now_ns = self._job_clock_ns()
        stall = self._stalls.look(now_ns, silence_counts=not self._reader.blocked)
        for lot in self._lots.ready(now_ns, hurry=stall is not None):
            self._packer.add(lot)
        if stall is not None:
            self._packer.add(stall)
        moved_on = self._reader.position.segment != self._committed_segment
        # After a restart, steps since the last checkpoint count twice in the metrics.
        stepped = state.steps_ended != self._committed_steps
        aged = stepped and time.monotonic() - self._committed_at > _CHECKPOINT_EVERY_S
        if state.stopped or stall is not None or moved_on or aged or self._packer.due:
            self._commit()
        self.exhausted = state.stopped
        return self._reader.behind and not state.stopped

    def hurry(self) -> None:
        """Put all steps that have ended into the outbox now."""
        if not (self.exhausted or self.gone):
            for lot in self._lots.ready(self._job_clock_ns(), hurry=True):
                self._packer.add(lot)
            self._commit()

    def report(self, problem: str | None, done: bool = False) -> None:
        """Tell the job, and the metrics, how things stand."""
        books, checkpoint = self.books, self._checkpoint
        self.measurements.health(books, sum(folder.file_sizes(self.spool).values()))
        state, refusal = self._state, self.outbox.ledger.refusal
        step = state.current if state.current.number is not None else last_step(state)
        if step is not None and step.number != self._step[0]:
            self._step = (step.number, time.time())
        status = Status(
            books=books,
            windows_lost=checkpoint.windows_lost,
            problem=problem if len(self.outbox) else None,
            losses=checkpoint.losses + ([refusal] if refusal else []),
            done=done,
            identity=state.identified.identity,
            step=self._step[0],
            step_seen_at=self._step[1],
            step_s=state.pace.usual_ns / 1e9,
        )
        if status != self._written and not self.gone:
            with contextlib.suppress(OSError):
                write_document(self.spool / folder.STATUS, status)
                self._written = status

    def release(self, remove: bool = False) -> None:
        self.outbox.close()
        self.measurements.close()
        if remove and not self.gone:
            folder.remove_spool(self.spool)
        self._lock.release()

    def lost(self, spans: int, why: str) -> None:
        self._checkpoint.lose(spans, why)

    def saw_memory(self, memory: Memory) -> None:
        self.measurements.memory(memory)

    def _job_clock_ns(self) -> int:
        return self._state.last_ns + int((time.monotonic() - self._heard_at) * 1e9)

    def _end_journal(self, died: bool) -> None:
        self.job_died = died
        if died:
            self._assembler.job_died(self._job_clock_ns() if self._seen_alive else 0)
        else:
            self._assembler.job_stopped()

    def _on_step(self, period: Period, summary: StepSummary) -> None:
        self.measurements.step(period, summary)
        if summary.reason == "slow" and self._policy.capture_after_slow and self.job_alive:
            with contextlib.suppress(OSError):
                capture_after_slow(
                    self.spool,
                    self._state.identified.identity,
                    summary.number,
                    self._state.pace.usual_ns / 1e9,
                    self._policy.capture_cooldown_s,
                )

    def _commit(self) -> None:
        checkpoint, spent = self._checkpoint, self._packer.spent
        self._packer.flush()
        if self.gone:
            return
        checkpoint.next_request = self.outbox.next_request
        save_checkpoint(self.spool, checkpoint)
        self.outbox.publish()
        self._committed_segment = self._reader.position.segment
        self._committed_steps, self._committed_at = self._state.steps_ended, time.monotonic()
        self._reader.remove_read_segments(last_too=self._state.stopped)
        for file in spent:
            file.remove()
        # The other half is for the journal, and for the window that is being saved.
        with self.outbox.lock:
            waiting = self.outbox.spans
            if self.outbox.shrink(self._policy.max_spool_bytes // 2):
                checkpoint.dropped += waiting - self.outbox.spans
                checkpoint.explain("the spool reached max_spool_bytes, or its disk is full")
        if spent:
            spent.clear()
            return_memory()
