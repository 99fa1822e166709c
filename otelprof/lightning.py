"""Profiles a Lightning job: `Trainer(callbacks=[OtelprofCallback()])`."""

from otelprof._hooks.trainers.lightning import OtelprofCallback

__all__ = ["OtelprofCallback"]
