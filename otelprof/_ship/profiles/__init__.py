"""Ships saved profiles, for `otelprof send` and `otelprof watch`."""
