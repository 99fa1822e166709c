"""The checks behind `otelprof doctor`. Each returns lines to show."""
