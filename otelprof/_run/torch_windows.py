"""Windows of torch's profiler for a `LoopSession`."""

from collections.abc import Mapping
from typing import Any

from otelprof._record.session import Session
from otelprof._run import record_functions
from otelprof._torch.profiler import _TorchWindows, profile


class TorchWindows(_TorchWindows):
    """`options` are `otelprof.torch.profile`'s."""

    def __init__(self, session: Session, options: Mapping[str, Any]) -> None:
        owner = profile(**options)
        owner._session = session
        super().__init__(owner)

    def prepare(self) -> None:
        super().prepare()
        record_functions.window_opened()

    def stop(self) -> None:
        record_functions.window_closing()
        super().stop()
