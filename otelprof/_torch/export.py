"""Lets a window be saved more than once, which torch does not."""

import contextlib
import functools
import os
import shutil
import weakref
from typing import Any

import torch

_SAVED = "_otelprof_saved"
_Profiler = torch.autograd.profiler.profile


class _Saved:
    """An open copy of a window's file, which lasts even if the file is moved or deleted."""

    def __init__(self, results: object, path: str) -> None:
        self.results = results
        self._file = open(path, "rb")  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def copy_to(self, path: str) -> None:
        with contextlib.suppress(OSError):
            if os.path.samestat(os.stat(path), os.fstat(self._file.fileno())):
                return
        self._file.seek(0)
        with open(path, "wb") as copy:
            shutil.copyfileobj(self._file, copy, 1 << 20)


def _wants_python_export(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """torch's own exporter in Python can run any number of times."""
    order = ("metadata", "use_python_export", "cuda_graph_annotations", "graph_lanes")
    given = dict(zip(order, args, strict=False)) | kwargs
    lanes = given.get("graph_lanes", "none") != "none"
    return bool(given.get("use_python_export") or given.get("cuda_graph_annotations") or lanes)


@functools.cache
def allow_repeated_export() -> None:
    """This stays in place, because users export after the profiler has stopped."""
    export = _Profiler.export_chrome_trace

    @functools.wraps(export)
    def export_or_copy(self: Any, path: str, *args: Any, **kwargs: Any) -> Any:
        results = getattr(self, "kineto_results", None)
        if results is None or _wants_python_export(args, kwargs):
            return export(self, path, *args, **kwargs)
        saved: _Saved | None = getattr(self, _SAVED, None)
        if saved is not None and saved.results is results:
            return saved.copy_to(path)
        outcome = export(self, path, *args, **kwargs)
        with contextlib.suppress(OSError):
            if os.path.isfile(path):
                setattr(self, _SAVED, _Saved(results, path))
        return outcome

    _Profiler.export_chrome_trace = export_or_copy
