"""otelprof."""
