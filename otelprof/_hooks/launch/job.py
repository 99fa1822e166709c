"""Profiles the script that this process runs, with whichever framework it turns out to use."""

import atexit
import functools
from collections.abc import Callable
from dataclasses import dataclass

from otelprof._core.guard import guard, warn_once
from otelprof._core.imports import libraries_first
from otelprof._core.threads import new_lock, start_hidden
from otelprof._hooks import inventory, workers
from otelprof._hooks.after_import import after_import
from otelprof._hooks.lifetimes import LOOP, RUN
from otelprof._hooks.loop import Loop
from otelprof._record.framework import Framework
from otelprof._record.schedule import Schedule

_PATIENCE_S = 50.0
_STEPS = (
    "If the job is past its start-up, its loop has no optimizer, loader, model or jitted function "
    "that otelprof knows. Put `with otelprof.step_range(n):` round each step"
)


@dataclass(frozen=True)
class Orders:
    """What the command line asks for."""

    schedule: Schedule
    settings: dict[str, object]
    torch_options: dict[str, bool]


class Job:
    def __init__(self, orders: Orders) -> None:
        self.error: BaseException | None = None
        self._orders = orders
        self._loop = Loop(orders.schedule, orders.settings, self._make_windows)

    def start(self) -> None:
        # A forked worker has a job of its own, and its parent's hooks.
        first, workers.wrap = not RUN.holders, self._in_worker
        with libraries_first():
            inventory.hold(Job, RUN, LOOP)
            self._loop.start()
        # At exit, so that the script's threads, exit handlers and traceback all come first.
        atexit.register(self.finish)
        start_hidden(self._watch_for_steps)
        if first:
            after_import("torch", _on_torch)
            after_import("jax", lambda module: inventory.refresh())

    def finish(self) -> None:
        if self._loop.stop(self.error) and self._has_no_steps() and not self.error:
            warn_once("no-steps", f"no steps were found, so only ranges were recorded. {_STEPS}")

    def _watch_for_steps(self) -> None:
        never = new_lock()
        never.acquire()
        never.acquire(timeout=_PATIENCE_S)
        if self._has_no_steps() and self._loop.session.running:
            warn_once("no-steps", f"no step has ended in {_PATIENCE_S:g} s. {_STEPS}")

    def _has_no_steps(self) -> bool:
        return not (self._loop.session.steps_done or self._loop.handed_over)

    def _in_worker(self, function: Callable[..., object]) -> Callable[..., object]:
        self._loop.handed_over = True
        return functools.partial(_run_worker, self._orders, function)

    def _make_windows(self, framework: str) -> Framework:
        if framework == "torch":
            from otelprof._hooks.torch.loop_windows import LoopWindows

            return LoopWindows(self._orders.torch_options)
        from otelprof._hooks.jax.windows import JaxWindows

        return JaxWindows(chosen_by_user=False)


def _on_torch(_: object) -> None:
    with libraries_first():
        from otelprof._hooks.torch import kineto

    kineto.register_host_only()
    inventory.refresh()


def _run_worker(orders: Orders, function: Callable[..., object], *args: object) -> object:
    job = None
    with guard("profiling a worker"):
        job = Job(orders)
        job.start()
    try:
        return function(*args)
    except BaseException as error:
        if job is not None:
            job.error = error
        raise
    finally:
        # A forked worker runs no exit handlers.
        if job is not None:
            job.finish()
