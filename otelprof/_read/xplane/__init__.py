"""Reads XPlanes, which JAX's profiler writes."""
