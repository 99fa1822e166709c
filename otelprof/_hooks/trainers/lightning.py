"""The callback for Lightning."""

import contextlib
import importlib
from typing import Any

from otelprof._hooks.trainers.callback import TrainerProfiler
from otelprof._record.schedule import Schedule, backoff_schedule


def _callback_classes() -> tuple[type, ...]:
    """Lightning ships as two packages, and each accepts only its own class of callback."""
    classes = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        with contextlib.suppress(ImportError):
            classes.append(importlib.import_module(package).Callback)
    if not classes:
        raise ImportError("otelprof.lightning needs lightning or pytorch-lightning")
    return tuple(dict.fromkeys(classes))


class OtelprofCallback(*_callback_classes()):  # type: ignore[misc]
    """Profiles `Trainer.fit`: `Trainer(callbacks=[OtelprofCallback()])`.

    Takes `otelprof.torch.profile`'s arguments. The schedule and `record_shapes` default to those of
    `otelprof run`. A step ends with each batch in which an optimizer stepped.
    """

    def __init__(self, *, schedule: Schedule | None = backoff_schedule, **options: Any) -> None:
        self._profiler = TrainerProfiler(schedule, options)
        self._global_step = 0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._global_step = trainer.global_step
        self._profiler.start(trainer.global_step)

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if trainer.global_step != self._global_step:
            self._global_step = trainer.global_step
            self._profiler.step()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._profiler.pause()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._profiler.resume()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._profiler.stop()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._profiler.stop(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # The tuner leaves `fit` with neither `on_train_end` nor `on_exception`.
        if stage == "fit":
            self._profiler.stop()
