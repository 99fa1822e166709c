"""Profiles a loop that is not ours to edit: a script under `otelprof run`, or a trainer's."""
