"""Runs a script under `otelprof run`."""
