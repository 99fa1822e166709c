"""Windows of torch's profiler for a script or a trainer, whose user never asked for it."""

import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from otelprof._core.threads import is_main_thread, listed_thread
from otelprof._hooks.torch import kineto, record_functions
from otelprof._hooks.torch.profiler import DrivenProfile
from otelprof._hooks.torch.windows import TorchWindows
from otelprof._record.framework import OpenWindow


class LoopWindows(TorchWindows):
    """`options` are torch's arguments."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(DrivenProfile(**options))
        self.chosen_by_user = bool(options.get("activities") or options.get("use_cuda"))

    def prepare(self, window: OpenWindow, kernels: bool) -> bool:
        prepared = super().prepare(window, kernels)
        if prepared:
            record_functions.window_opened()
        return prepared

    def start(self) -> None:
        thread = listed_thread()
        if not is_main_thread() and (thread is None or isinstance(thread, threading._DummyThread)):
            raise RuntimeError("`threading` did not start this thread, so it could end unseen")
        super().start()

    def stop(self) -> None:
        record_functions.window_closing()()
        super().stop()

    def abandon(self) -> Callable[[], None]:
        end_ranges, forget = record_functions.window_closing(), super().abandon()

        def forget_with_ranges() -> None:
            forget()
            end_ranges()

        return forget_with_ranges

    def forget(self, on_its_thread: bool) -> None:
        record_functions.window_closing()
        super().forget(on_its_thread)

    def save(self, path: Path) -> None:
        try:
            super().save(path)
        finally:
            if not self._owner.on_trace_ready:
                self._owner.profiler = None  # Nobody will read its results, which can be large.

    def _kineto_log(self) -> AbstractContextManager[None]:
        return kineto.silenced()
