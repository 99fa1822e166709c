"""Encoding, the outbox, transports and metrics."""
