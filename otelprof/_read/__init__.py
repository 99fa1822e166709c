"""A folder or a file for each foreign format, each giving the same timeline model."""
