"""The callback for Lightning."""

import contextlib
import importlib
from typing import Any

from otelprof._hooks.torch.trainer_events import LightningEvents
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


class OtelprofCallback(LightningEvents, *_callback_classes()):  # type: ignore[misc]
    """Profiles `Trainer.fit`: `Trainer(callbacks=[OtelprofCallback()])`.

    Takes `otelprof.torch.profile`'s arguments. The schedule and `record_shapes` default to those of
    `otelprof run`. A step ends with each batch in which an optimizer stepped.
    """

    def __init__(self, *, schedule: Schedule | None = backoff_schedule, **options: Any) -> None:
        super().__init__(TrainerProfiler(schedule, options))
