"""The one OTLP receiver: its gRPC and HTTP sides, and its limits."""
