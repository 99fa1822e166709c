"""`otelprof send`."""
