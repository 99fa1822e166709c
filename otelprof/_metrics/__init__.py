"""The metrics' definitions, their meters and their export."""
