"""Windows of torch's profiler for a `LoopSession`, whose user never asked for that profiler."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from otelprof._hooks.torch import kineto, record_functions
from otelprof._hooks.torch.profiler import profile
from otelprof._hooks.torch.windows import TorchWindows
from otelprof._record.session import Session


class LoopWindows(TorchWindows):
    """`options` are `otelprof.torch.profile`'s."""

    def __init__(self, session: Session, options: Mapping[str, Any]) -> None:
        owner = profile(**options)
        owner._session = session
        super().__init__(owner)
        self.chosen_by_user = bool(options.get("activities") or options.get("use_cuda"))

    def prepare(self, kernels: bool) -> bool:
        prepared = super().prepare(kernels)
        if prepared:
            record_functions.window_opened()
        return prepared

    def stop(self) -> None:
        record_functions.window_closing()()
        super().stop()

    def abandon(self) -> Callable[[], None]:
        end_ranges, forget = record_functions.window_closing(), super().abandon()

        def forget_with_ranges() -> None:
            forget()
            end_ranges()

        return forget_with_ranges

    def save(self, path: Path) -> None:
        try:
            super().save(path)
        finally:
            if not self._owner.on_trace_ready:
                self._owner.profiler = None  # Nobody will read its results, which can be large.

    def _kineto_log(self) -> AbstractContextManager[None]:
        return kineto.silenced()
