"""grpc, without its own log line for every failed handshake: we report those ourselves."""

import os

os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import grpc

__all__ = ["grpc"]
