"""Reads the SQLite export of an Nsight Systems report."""
