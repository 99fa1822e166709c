"""Reads Trace Event JSON, which torch's profiler and others write."""
