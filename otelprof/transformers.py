"""Profiles a Hugging Face job: `Trainer(..., callbacks=[OtelprofCallback()])`."""

from otelprof._run.transformers_callback import OtelprofCallback

__all__ = ["OtelprofCallback"]
