"""Reads OTLP JSON files."""
