"""The callback for Hugging Face's `Trainer`."""

from typing import Any

from transformers import TrainerCallback

from otelprof._hooks.trainers.callback import TrainerProfiler
from otelprof._record.annotations import phase_range
from otelprof._record.schedule import Schedule, backoff_schedule

_CHECKPOINT = phase_range("checkpoint")


class OtelprofCallback(TrainerCallback):  # type: ignore[misc]
    """Profiles `Trainer.train`: `Trainer(..., callbacks=[OtelprofCallback()])`.

    Takes `otelprof.torch.profile`'s arguments. The schedule and `record_shapes` default to those of
    `otelprof run`. A step's number is `global_step` at its start.
    """

    def __init__(self, *, schedule: Schedule | None = backoff_schedule, **options: Any) -> None:
        self._profiler = TrainerProfiler(schedule, options)
        self._saving = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._saving = False
        self._profiler.start(state.global_step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end_saving()
        self._profiler.resume()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._profiler.step()
        self._expect(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._expect(control)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not control.should_evaluate:
            self._expect(control)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # An evaluation that was not announced: of a second data set, or another callback's.
        self._end_saving()
        self._profiler.pause()

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._profiler.resume()
        self._expect(control)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end_saving()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end_saving()
        self._profiler.stop()

    def _expect(self, control: Any) -> None:
        """`Trainer` logs, evaluates and saves in that order, and tells us only after each."""
        if control.should_evaluate:
            self._profiler.pause()
        elif control.should_save and not control.should_log and not self._saving:
            self._saving = True
            _CHECKPOINT.begin()

    def _end_saving(self) -> None:
        if self._saving:
            self._saving = False
            _CHECKPOINT.end()
