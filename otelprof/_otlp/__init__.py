"""Sends and receives OTLP: transports, retries, JSON and the receiver."""
