"""Follows spools and decides what ships: the shipper, `otelprof watch` and `otelprof send`."""
