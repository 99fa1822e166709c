"""Profiles a Lightning job: `Trainer(callbacks=[OtelprofCallback()])`."""

from otelprof._run.lightning_callback import OtelprofCallback

__all__ = ["OtelprofCallback"]
