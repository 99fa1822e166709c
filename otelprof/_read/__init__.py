"""One module a format, each giving the same timeline model."""
