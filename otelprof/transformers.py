"""Profiles a Hugging Face job: `Trainer(..., callbacks=[OtelprofCallback()])`."""

from otelprof._hooks.trainers.transformers import OtelprofCallback

__all__ = ["OtelprofCallback"]
