"""Ships spools: for the job's own shipper, for `otelprof watch` and for `otelprof send`."""
