"""Profiles the script that this process runs, with whichever framework it turns out to use."""

import atexit
import functools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from otelprof._core.guard import guard, warn
from otelprof._core.imports import libraries_first
from otelprof._hooks import surroundings
from otelprof._hooks.after_import import after_import
from otelprof._hooks.launch.workers import follow_workers
from otelprof._hooks.loop_session import LoopSession
from otelprof._record.current import current
from otelprof._record.schedule import Schedule


@dataclass(frozen=True)
class Orders:
    """What the command line asks for."""

    schedule: Schedule
    settings: dict[str, object]
    torch_options: dict[str, bool]


class _Session(LoopSession):
    def __init__(self, orders: Orders) -> None:
        super().__init__(orders.schedule, orders.settings)
        self._orders = orders

    def choose(self, framework: str) -> None:
        """The first framework to show a step gets the windows."""
        if self.has_framework or not self.paused:
            return
        if framework == "torch":
            from otelprof._hooks.torch.loop_windows import LoopWindows

            self.use(LoopWindows(self, {**self._orders.settings, **self._orders.torch_options}))
        else:
            from otelprof._hooks.jax.windows import JaxWindows

            windows = JaxWindows()
            windows.chosen_by_user = False
            self.use(windows)

    def begin_step(self, number: int, opener: object) -> bool:
        # The script calls `step_range` itself, as an inference loop must.
        for framework in ("torch", "jax"):
            if self.paused and sys.modules.get(framework) is not None:
                with guard("choosing a framework"):
                    self.choose(framework)
        return super().begin_step(number, opener)


class Job:
    def __init__(self, orders: Orders) -> None:
        self.error: BaseException | None = None
        self._orders = orders
        self._session = _Session(orders)
        self._pid = os.getpid()
        self._handed_over = self._finished = False

    def start(self) -> None:
        global _job
        first, _job = _job is None, self
        with libraries_first():
            self._session.start(ship_start_up=True)
        # At exit, so that the script's threads, exit handlers and traceback all come first.
        atexit.register(self.finish)
        if first:
            after_import("torch", _on_torch)
            after_import("jax", _on_jax)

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

    def attach(self) -> None:
        if self._session.running:
            surroundings.attach(self._session, self._session.settings.phases)

    def on_optimizer(self) -> None:
        if self._leads():
            self._session.choose("torch")
            self._session.resume()

    def on_optimizer_step(self) -> None:
        was_running = self._session.running
        if self._leads() and was_running:
            self._session.choose("torch")
            self._session.step()
        else:
            self._session.step_num += 1
            self.on_optimizer()

    def on_jax_step(self) -> None:
        if self._leads():
            self._session.choose("jax")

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
            session.start()
        return True


# The patches last as long as the process, and a forked worker has a job of its own.
_job: Job | None = None


def _tell(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: method(_job, *args)


def _on_torch(_: object) -> None:
    with libraries_first():
        from otelprof._hooks.torch import kineto, neighbours, record_functions
        from otelprof._hooks.torch.optimizers import StepFinder

    kineto.register_host_only()
    neighbours.watch_for_others()
    record_functions.install()
    StepFinder(_tell(Job.on_optimizer), _tell(Job.on_optimizer_step)).install()
    follow_workers(_tell(Job.in_worker))
    _tell(Job.attach)()


def _on_jax(_: object) -> None:
    with libraries_first():
        from otelprof._hooks.jax.adopt import adopt

    adopt(_tell(Job.on_jax_step))
    _tell(Job.attach)()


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
