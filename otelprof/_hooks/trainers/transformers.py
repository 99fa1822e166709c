"""The callback for Hugging Face's `Trainer`."""

from typing import Any

from transformers import TrainerCallback

from otelprof._hooks import inventory
from otelprof._hooks.lifetimes import TRAINER_CALLBACK
from otelprof._hooks.torch.trainer_events import TransformersEvents
from otelprof._hooks.trainers.callback import TrainerProfiler
from otelprof._record.schedule import Schedule, backoff_schedule


class OtelprofCallback(TransformersEvents, TrainerCallback):  # type: ignore[misc]
    """Profiles `Trainer.train`: `Trainer(..., callbacks=[OtelprofCallback()])`.

    Takes `otelprof.torch.profile`'s arguments. The schedule and `record_shapes` default to those of
    `otelprof run`. A step's number is `global_step` at its start.
    """

    def __init__(self, *, schedule: Schedule | None = backoff_schedule, **options: Any) -> None:
        super().__init__(TrainerProfiler(schedule, options))
        inventory.hold(OtelprofCallback, TRAINER_CALLBACK)
