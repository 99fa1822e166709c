"""The checkpoint phase.

The hooks are on what the public functions call, so `from torch import save` is timed too.
"""

import functools
import io
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from otelprof._hooks.patching import Patches
from otelprof._hooks.torch.phases.timing import Phase, thread, timed_as
from otelprof._hooks.torch.uncompiled import see_through

_CHECKPOINT = Phase("checkpoint")
_DISTRIBUTED = "torch.distributed.checkpoint"
# (module, function)
_SAVERS = (
    (f"{_DISTRIBUTED}.state_dict_saver", "_save_state_dict"),
    ("safetensors.torch", "serialize_file"),
    # Lightning has torch save into memory, and then writes the file itself.
    ("lightning.fabric.plugins.io.torch_io", "_atomic_save"),
    ("lightning_fabric.plugins.io.torch_io", "_atomic_save"),
)
# The compiler saves its caches.
_NOT_THE_JOBS = ("checkpoint", "compile")


class _TimedWriter:
    """`torch.save`'s archive, from opening the file to closing it."""

    @see_through
    def __init__(self, open_archive: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._entry = _CHECKPOINT.begin()
        try:
            self._writer = open_archive(*args, **kwargs)
        except BaseException as error:
            _CHECKPOINT.end(self._entry, error)
            raise

    @see_through
    def __enter__(self) -> Any:
        return self._writer.__enter__()

    @see_through
    def __exit__(self, *failure: Any) -> Any:
        try:
            return self._writer.__exit__(*failure)
        finally:
            _CHECKPOINT.end(self._entry, failure[1])


def install(patches: Patches) -> None:
    timed = timed_as(_CHECKPOINT, patches)

    def timed_archive(open_archive: Callable[..., Any]) -> Callable[..., Any]:
        @see_through
        def open_timed(*args: Any, **kwargs: Any) -> Any:
            if not patches.active or thread.inside in _NOT_THE_JOBS:
                return open_archive(*args, **kwargs)
            return _TimedWriter(open_archive, *args, **kwargs)

        return open_timed

    def timed_legacy(save: Callable[..., Any]) -> Callable[..., Any]:
        timed_save = timed(save)

        @see_through
        def save_timed(saved: object, file: object, *args: Any, **kwargs: Any) -> Any:
            # Pickling a tensor saves its storage into memory this way.
            chosen = save if isinstance(file, io.BytesIO) else timed_save
            return chosen(saved, file, *args, **kwargs)

        return save_timed

    def time_saver(function: str, module: ModuleType) -> None:
        patches.wrap(module, function, timed)

    def time_staging(package: ModuleType) -> None:
        saver = package.state_dict_saver
        patches.wrap(saver, "async_save", timed)
        patches.replace(package, "async_save", saver.async_save)

    patches.wrap(torch.serialization, "_open_zipfile_writer", timed_archive)
    patches.wrap(torch.serialization, "_legacy_save", timed_legacy)
    for module, function in _SAVERS:
        patches.when_imported(module, functools.partial(time_saver, function))
    patches.when_imported(_DISTRIBUTED, time_staging)
