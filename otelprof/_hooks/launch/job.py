"""Profiles the script that this process runs, with whichever framework it turns out to use."""

import atexit
import functools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass

from otelprof._core.guard import guard, warn
from otelprof._core.imports import libraries_first
from otelprof._hooks import inventory, loop
from otelprof._hooks.after_import import after_import
from otelprof._hooks.lifetimes import LOOP, RUN
from otelprof._hooks.loop import LoopListener
from otelprof._record.current import current
from otelprof._record.framework import Framework
from otelprof._record.schedule import Schedule
from otelprof._record.session import Session


@dataclass(frozen=True)
class Orders:
    """What the command line asks for."""

    schedule: Schedule
    settings: dict[str, object]
    torch_options: dict[str, bool]


class Job(LoopListener):
    def __init__(self, orders: Orders) -> None:
        self.error: BaseException | None = None
        self._orders = orders
        # The frameworks that may take the windows. The first to show a step gets them.
        self._candidates: tuple[str, ...] = ()
        hooks = inventory.SessionHooks()
        self._session = Session(orders.schedule, orders.settings, hooks, self._find_framework)
        self._pid = os.getpid()
        self._handed_over = self._finished = False

    def start(self) -> None:
        # A forked worker has a job of its own, and its parent's hooks.
        first, loop.listener = not RUN.holders, self
        self._candidates = inventory.FRAMEWORKS
        with libraries_first():
            inventory.hold(Job, RUN, LOOP)
            self._session.start(paused=True, ship_start_up=True)
        # At exit, so that the script's threads, exit handlers and traceback all come first.
        atexit.register(self.finish)
        if first:
            after_import("torch", _on_torch)
            after_import("jax", lambda module: inventory.refresh())

    def finish(self) -> None:
        if self._finished or os.getpid() != self._pid:
            return
        self._finished = True
        self._session.stop(self.error)
        if not (self._session.steps_done or self._handed_over or self.error):
            warn(
                "no steps were found, so only ranges were recorded. A step is a torch optimizer's "
                "step(), a jax.profiler.StepTraceAnnotation or an otelprof.step_range"
            )

    def on_optimizer(self) -> None:
        if self._leads():
            self._candidates = ("torch",)
            self._session.resume()

    def on_optimizer_step(self) -> None:
        was_running = self._session.running
        if self._leads() and was_running:
            self._candidates = ("torch",)
            self._session.step()
        else:
            self._session.step_num += 1
            self.on_optimizer()

    def on_jax_step(self) -> None:
        if self._leads():
            self._candidates = ("jax",)

    def in_worker(self, function: Callable[..., object]) -> Callable[..., object]:
        self._handed_over = True
        return functools.partial(_run_worker, self._orders, function)

    def _leads(self) -> bool:
        """While the script's own otelprof profiler runs, ours stops, so no step is sent twice."""
        session = self._session
        if self._finished or os.getpid() != self._pid:
            return False
        if current.session is not None and current.session is not session:
            self._handed_over = True
            session.stop()
            return False
        if not session.running:
            session.start(paused=True)
        return True

    def _find_framework(self) -> Framework | None:
        loaded = [name for name in self._candidates if sys.modules.get(name) is not None]
        if loaded[:1] == ["torch"]:
            from otelprof._hooks.torch.loop_windows import LoopWindows

            return LoopWindows(self._orders.torch_options)
        if loaded:
            from otelprof._hooks.jax.windows import JaxWindows

            return JaxWindows(chosen_by_user=False)
        return None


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
