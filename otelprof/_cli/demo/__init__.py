"""`otelprof demo`: a small training job with one slow rank."""
